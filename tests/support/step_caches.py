# Settings with which each backend both skips and computes in a dozen of the miniature's steps, with no calibration.
SKIPPING = {
    "cache_dit": {"residual_diff_threshold": 0.6, "enable_taylorseer": True, "Bn_compute_blocks": 1},
    "tea_cache": {"coefficients": [0, 0, 0, 0, 0.08]},
    "mag_cache": {"mag_ratios": [1, 1.05, 0.9]},
    "sea_cache": {"sea_threshold": 0.6},
    "step_cache": {},
}
