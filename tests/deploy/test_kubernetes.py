"""The manifests against a real API server, which has no nodes."""

import json
import subprocess

import pytest
import trustme
import yaml

from baton.cli.options import CACHE_FLAGS, ENGINE_FLAGS
from baton.cli.service_flags import GATEWAY_FLAGS, SERVICE_FLAGS
from tests.deploy.dockerfile import compiler_folders
from tests.support.cases import ROOT
from tests.support.processes import free_port, started, wait_for
from tests.support.tools import tool


def render(name):
    return list(
        yaml.safe_load_all(subprocess.check_output([tool("kubectl"), "kustomize", ROOT / "deploy/kubernetes" / name]))
    )


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    folder, (store, peers, port) = tmp_path_factory.mktemp("cluster"), (free_port() for _ in range(3))
    authority, key, store = trustme.CA(key_type=trustme.KeyType.RSA), folder / "key.pem", f"http://127.0.0.1:{store}"
    authority.private_key_pem.write_to_path(key)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    etcd = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd.append(f"--listen-peer-urls=http://127.0.0.1:{peers}")
    api = [f"--etcd-servers={store}", f"--secure-port={port}", "--bind-address=127.0.0.1", f"--cert-dir={folder}"]
    api += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", f"--token-auth-file={folder}/tokens"]
    api += [f"--service-account-{name}-file={key}" for name in ("key", "signing-key")]
    api += ["--service-account-issuer=baton", "--service-cluster-ip-range=10.0.0.0/24"]
    kubectl = [tool("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=token", f"--cache-dir={folder}"]
    kubectl += [f"--certificate-authority={folder}/apiserver.crt", "--kubeconfig=/dev/null", "--warnings-as-errors"]

    def run(items, *flags):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return subprocess.run([*kubectl, "apply", "-f-", *flags], input=listed, capture_output=True, text=True)

    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "baton", "labels": labels}}
    with started(tool("etcd"), *etcd), started(tool("kube-apiserver"), *api):
        wait_for(lambda: run([namespace]).returncode == 0)
        yield lambda items: run(items, "--dry-run=server", "--validate=strict")


@pytest.mark.parametrize("name", ["base", "hub", "istio", "one-machine", "two-machines"])
def test_the_api_server_takes_them_under_the_restricted_pod_standard(apply, name):
    items = [item for item in render(name) if "istio.io" not in item["apiVersion"]]  # Istio's own kinds are not there
    run = apply(items)
    assert (run.returncode, run.stderr, run.stdout.count("created")) == (0, "", len(items))
    deployment = next(item for item in items if item["kind"] == "Deployment")
    del deployment["spec"]["template"]["spec"]["securityContext"]
    assert "restricted" in apply([deployment]).stderr


@pytest.mark.parametrize(("name", "scheme"), [("base", "dns:///"), ("istio", "")])
def test_their_parts_fit_together(name, scheme):
    items = {(item["kind"], item["metadata"]["name"]): item for item in render(name)}
    known = {f"BATON_{flag.upper()}" for flag in (*SERVICE_FLAGS, *GATEWAY_FLAGS, "workers")}
    workers = []
    for role in ("ar", "dit", "gateway"):
        pod, service = (
            items["Deployment", f"baton-{role}"]["spec"]["template"],
            items["Service", f"baton-{role}"]["spec"],
        )
        [container], labels = pod["spec"]["containers"], pod["metadata"]["labels"].items()
        env = {entry["name"]: entry.get("value") for entry in container["env"]}
        assert known | {"HF_TOKEN"} >= set(env) >= {"BATON_CLUSTER_TOKEN", "HF_TOKEN"}
        assert (
            f"BATON_HEALTH_PORT={container['livenessProbe']['grpc']['port']}"
            in (ROOT / "deploy/Dockerfile").read_text()
        )
        policy, budget = (items[kind, f"baton-{role}"]["spec"] for kind in ("NetworkPolicy", "PodDisruptionBudget"))
        for selector in (service["selector"], policy["podSelector"]["matchLabels"], budget["selector"]["matchLabels"]):
            assert selector.items() <= labels
            assert selector["app.kubernetes.io/component"] == role
        ports = [entry["port"] for entry in service["ports"]]
        assert policy["ingress"][0]["ports"] == [{"port": port} for port in ports]
        if role != "gateway":
            assert (service.get("clusterIP") == "None") == bool(scheme)
            workers.append(f"{container['args'][1]}={scheme}baton-{role}:{ports[0]}")
    assert f"BATON_HTTP_PORT={ports[1]} " in (ROOT / "deploy/Dockerfile").read_text()
    assert (env["BATON_WORKERS"], "BATON_MESH" in env) == (" ".join(workers), not scheme)


@pytest.mark.parametrize(("name", "gpus"), [("one-machine", 8), ("two-machines", 16)])
def test_the_real_models_workers_take_every_gpu_and_one_for_each_rank(name, gpus):
    items, taken = {(item["kind"], item["metadata"]["name"]): item for item in render(name)}, 0
    for role in ("ar", "dit"):
        deployment = items["Deployment", f"baton-{role}"]["spec"]
        [container] = deployment["template"]["spec"]["containers"]
        env = {entry["name"]: entry.get("value") for entry in container["env"]}
        assert set(env) - {"HF_TOKEN"} <= {
            f"BATON_{flag.upper()}" for flag in (*SERVICE_FLAGS, *ENGINE_FLAGS, *CACHE_FLAGS)
        }
        assert int(env["BATON_TENSOR_PARALLEL"]) == container["resources"]["limits"]["nvidia.com/gpu"]
        assert ("HorizontalPodAutoscaler", f"baton-{role}") not in items
        taken += deployment["replicas"] * int(env["BATON_TENSOR_PARALLEL"])
    assert taken == gpus


@pytest.mark.parametrize("role", ["ar", "dit"])
def test_a_gpu_worker_has_room_for_nccl_and_a_place_for_compiled_code(role):
    items = {(item["kind"], item["metadata"]["name"]): item for item in render("one-machine")}
    pod = items["Deployment", f"baton-{role}"]["spec"]["template"]["spec"]
    volumes = {volume["name"]: volume.get("emptyDir") for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
    assert mounted["/dev/shm"]["medium"] == "Memory"
    writable = [path for path, empty_dir in mounted.items() if empty_dir is not None]
    for folder in compiler_folders():
        assert any(folder.is_relative_to(path) for path in writable)


def test_every_pod_may_have_the_hubs_token_and_shares_its_downloads():
    items = render("hub")
    [claim] = [item for item in items if item["kind"] == "PersistentVolumeClaim"]
    pods = [item["spec"]["template"]["spec"] for item in items if item["kind"] == "Deployment"]
    assert (len(pods), claim["spec"]["accessModes"]) == (3, ["ReadWriteMany"])
    for pod in pods:
        [container] = pod["containers"]
        [token] = [entry for entry in container["env"] if entry["name"] == "HF_TOKEN"]
        assert token["valueFrom"]["secretKeyRef"]["optional"]
        claims = {volume["name"]: volume.get("persistentVolumeClaim") for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: claims[mount["name"]] for mount in container["volumeMounts"]}
        assert mounted["/home/baton/.cache/huggingface"] == {"claimName": claim["metadata"]["name"]}
