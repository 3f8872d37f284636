from tests.support import expert_stand_ins, simulated_cuda

if simulated_cuda.is_installed():
    expert_stand_ins.install()
