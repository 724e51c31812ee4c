"""CONSTRUCTED readings: no figure here came from a GPU.

`Driver` stands in for libnvidia-ml.so.1 beneath the real nvidia-ml-py, so the names, arguments and return shapes of
our calls are those of the installed bindings. What a real driver answers is for tests/gpu/.
"""

import ctypes
from unittest import mock

import pynvml
from faultbook.children import Place, Reading
from faultbook.classes.gpu import checks as gpu_probe
from faultbook.options import resolve
from faultbook.workers import devices
from faultbook.workers import gpu as gpu_worker

GIB = 1 << 30
HOST = "constructed-not-a-real-host"
NOT_SUPPORTED, NO_PERMISSION, INSUFFICIENT_SIZE, LOST = 3, 4, 7, 15
BUILD = {
    "torch": "2.8.0+cu128",
    "torch_cuda": "12.8",
    "architectures": ["sm_70", "sm_80", "sm_90"],
    "nccl_built": "2.27.3",
    "nccl_loaded": "2.27.3",
    "nccl_wheels": ["nvidia-nccl-cu12"],
}


def card(**changes):
    """Answers by NVML function: a value for each output, a function of the inputs, or None for not supported."""
    return {
        "Name": b"Constructed GPU",
        "used": 0,
        "processes": [],
        "ComputeMode": 0,
        "MigMode": (0, 0),
        "CudaComputeCapability": (9, 0),
        "EccMode": (1, 1),
        "TotalEccErrors": 0,
        "RemappedRows": (0, 0, 0, 0),
        "CurrentClocksEventReasons": 0x4,
        "Temperature": 55,
        "CurrPcieLinkWidth": 16,
        "MaxPcieLinkWidth": 16,
        "CurrPcieLinkGeneration": 5,
        "MaxPcieLinkGeneration": 5,
        "PcieReplayCounter": 0,
        "NvLinkState": lambda link: 1 if link < 18 else None,
        "NvLinkErrorCounter": 0,
        "P2PStatus": 0,
    } | changes


def consumer_card(**changes):
    lacking = ("MigMode", "EccMode", "TotalEccErrors", "RemappedRows", "NvLinkState", "NvLinkErrorCounter")
    return card(**dict.fromkeys(lacking) | {"P2PStatus": 1} | changes)


def _plain(argument):
    if isinstance(argument, pynvml.c_nvmlDevice_t):
        return ctypes.cast(argument, ctypes.c_void_p).value - 1
    return argument if isinstance(argument, int) else argument.value


class Driver:
    def __init__(self, cards, start=0, cuda=12080):
        self.cards, self.start, self.cuda = cards, start, cuda
        self.calls = [0] * len(cards)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name.partition("_")[0], arguments) or 0

    def _call(self, name, arguments):
        outputs = [getattr(a, "_obj", a) for a in arguments if hasattr(a, "_obj") or isinstance(a, ctypes.Array)]
        if name in ("nvmlInitWithFlags", "nvmlShutdown"):
            return self.start
        whole = {
            "nvmlDeviceGetCount": len(self.cards),
            "nvmlSystemGetCudaDriverVersion": self.cuda,
            "nvmlSystemGetDriverVersion": b"570.0",
        }
        if name in whole:
            outputs[0].value = whole[name]
            return 0
        index, name = _plain(arguments[0]), name.removeprefix("nvmlDeviceGet")
        answers = {"UUID": b"GPU-%d0000000" % index, **self.cards[index]}
        self.calls[index] += 1
        if self.calls[index] > answers.get("lost_after", self.calls[index]):
            return LOST
        if "error" in answers:
            return answers["error"]
        if name in answers.get("fails", {}):
            return answers["fails"][name]
        if name == "HandleByIndex":
            ctypes.c_void_p.from_buffer(outputs[0]).value = index + 1
        elif name == "MemoryInfo":
            outputs[0].total, outputs[0].used, outputs[0].free = 80 * GIB, answers["used"], 80 * GIB - answers["used"]
        elif name == "C2cModeInfoV":
            outputs[0].isC2cEnabled = answers.get(name, 0)
        elif name == "PciInfo":
            outputs[0].bus = 0x10 + index
        elif name == "ComputeRunningProcesses":
            outputs[0].value = len(answers["processes"])
            if answers["processes"] and len(outputs) == 1:
                return INSUFFICIENT_SIZE
            for at, (pid, size) in enumerate(answers["processes"]):
                outputs[1][at].pid, outputs[1][at].usedGpuMemory = pid, size
        else:
            answer = answers.get(name)
            if callable(answer):
                answer = answer(*map(_plain, arguments[1 : -len(outputs)]))
            if answer is None:
                return NOT_SUPPORTED
            for output, value in zip(outputs, answer if isinstance(answer, tuple) else [answer], strict=True):
                output.value = value
        return 0


def installed(cards, **more):
    return mock.patch.multiple(pynvml, nvmlLib=Driver(cards, **more), _nvmlGetFunctionPointer_cache={})


def exercise(flops=600e12, rate=50e9, wrong=0):
    return {
        "matmul": {"wrong": wrong, "flops": flops},
        "copy": {"wrong": 0, "to_gpu_bytes_per_s": rate, "from_gpu_bytes_per_s": rate},
    }


def xid_line(code, bus="10", rest="pid=1"):
    return f"NVRM: Xid (PCI:0000:{bus}:00): {code}, {rest}"


def checks(cards, exercises=None, build=BUILD, xids=(), torch_problem="", options=None, reach_s=None, **more):
    """The gpu probe's checks for these cards, by id. `xids` are lines of the kernel log, each with its age."""

    def run_worker(name, arguments, **_):
        if name == "gpu":
            ring = {"error": "", "lines": list(xids), "reach_s": reach_s}
            with installed(cards, **more), mock.patch.object(gpu_worker, "ring_buffer", lambda: ring):
                return Reading(host=HOST, readings=gpu_worker.read(**arguments))
        tested = [index for index, _ in arguments["gpus"]] if build and build["torch_cuda"] else []
        results = {index: (exercises or {}).get(index, exercise()) for index in tested}
        with installed(cards):
            library = devices.Nvml(pynvml)
            for index in (index for index in tested if "matmul" in results[index]):
                load = gpu_worker.under_load(library, library.handle(index)) | results[index].get("loaded", {})
                results[index] = results[index] | {"loaded": load}
        messages = [{"index": index, "exercise": result} for index, result in results.items() if result]
        return Reading(host=HOST, messages=[{"build": build}] * bool(build) + messages, problem=torch_problem)

    values = resolve(gpu_probe.OPTIONS, options or {})
    with mock.patch.object(gpu_probe, "run_worker", run_worker):
        return {check.id: check for check in gpu_probe.judge(gpu_probe.read(values, Place(), None), values)}


def eight_with_faults():
    cards = [card() for _ in range(8)]
    cards[1] = card(CurrentClocksEventReasons=0x48, Temperature=91)
    cards[3] = card(TotalEccErrors=lambda uncorrected, lifetime: 2 if uncorrected else 310, RemappedRows=(0, 1, 1, 0))
    cards[5] = card(CurrPcieLinkWidth=8)
    cards[6] = card(NvLinkState=lambda link: None if link >= 18 else int(link > 1))
    cards[7] = card(used=61 * GIB, processes=[(4242, 60 * GIB)])
    xid = (xid_line(48, "13"), 5400)
    return checks(cards, {1: exercise(flops=270e12), 5: exercise(rate=25e9)}, xids=[xid] * 2, options={"ranks": 8})
