"""Each allocating or creating call in the vendors' headers is counted, or left out for a reason."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import needs
import pytest

NATIVE = needs.ROOT / "pytest_gpuleak" / "native"
MAKES = re.compile(
    "alloc|attach|clone|create|import|instantiate|link|load|lock|map|open|register|reserve|retain",
    re.IGNORECASE,
)
_NOTHING = "it makes nothing: it asks, sets or undoes something"
_CALLBACK = "it only registers a callback"
_GRAPHICS = "the memory belongs to a graphics or video API"
LEFT_OUT = {
    "cuda": {
        _NOTHING: """
            cuCheckpoint* cuFuncIsLoaded cuFuncSet* cuGraph*Params cuGraphNodeFindInClone
            cuMemGetAllocation* cuMipmappedArrayGet* cuModuleGet* cuOccupancy* cuTexRef[GS]et*
            cu*ExternalSemaphoresAsync cuStreamAttachMemAsync cuTensorMap*
        """,
        _CALLBACK: "cu*egister*Callback cuDevice*egisterAsyncNotification",
        _GRAPHICS: "cuGraphics*",
        "CUPTI's resource callback counts contexts": "cuCtxAttach cuCtxCreate cuDevicePrimaryCtx*",
        "it lives and dies with a module, graph or link state, which is counted": """
            cuFuncLoad cuGraphAdd*Node cuGraphConditionalHandleCreate cuGraphUpload cuLinkAdd*
            cuLinkComplete
        """,
        "it maps memory that cuMemCreate has counted": "cuMemMapArrayAsync",
        "it is a record on the host, which the heap's meters see": "*UserObject* cuTexRefCreate",
        "it needs a fabric of GPUs, on which nothing has been tested": "cuLogicalEndpoint*",
    },
    "opencl": {
        _NOTHING: "clGet* clUnload* clEnqueueGenerateMipmapIMG",
        _GRAPHICS: "clCreateFrom* clCreateEventFrom* clEnqueue*GrallocObjectsIMG",
        "it is an older or a vendor's name for a core function, which is counted": """
            clCreateBufferWithPropertiesINTEL clCreateCommandQueueWithPropertiesKHR
            clCreateProgramWithILKHR clCreateSubDevicesEXT clRetainDeviceEXT
        """,
        "no driver that the tests can run on offers it": "*Semaphore* *AcceleratorINTEL *ARM",
    },
    "rocr": {
        _NOTHING: """
            hsa_queue_load_* hsa_signal_load_* hsa_amd_vmem_get_* hsa_ext_image_import
            hsa_amd_ipc_*_create hsa_memory_register hsa_memory_deregister
        """,
        _CALLBACK: "hsa_amd_*register_*",
        _GRAPHICS: "hsa_amd_interop_*",
        "it describes memory that is counted where it is allocated": """
            hsa_*_image_create* hsa_ext_sampler_create hsa_amd_vmem_import_shareable_handle
        """,
        "HIP keeps these in pools of its own, so their count says nothing": """
            hsa_*signal_create hsa_signal_group_create hsa_amd_ipc_signal_attach
        """,
        "it takes host memory or addresses, which the host's meters see": """
            hsa_code_object_reader_* hsa_executable_* hsa_soft_queue_create
            hsa_amd_vmem_address_reserve*
        """,
    },
}


def declared(headers, prefix):
    text = "".join(Path(header).read_text(errors="replace") for header in headers)
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
    return set(re.findall(rf"(?:\w|\*)\s+\(?({prefix}\w+)\)?\s*\(", code))


def headers_of(api):
    if api == "cuda":
        return [needs.cuda_headers() / "cuda.h"], "cu[A-Z]"
    if api == "rocr":
        folder = needs.toolchain("rocm-6.3.3") / "include" / "hsa"
        return [folder / f"{name}.h" for name in ("hsa", "hsa_ext_amd", "hsa_ext_image")], "hsa_"
    return needs.tool(sorted(Path("/usr/include/CL").glob("cl*.h")), "OpenCL's headers"), "cl[A-Z]"


@pytest.mark.parametrize("api", LEFT_OUT)
def test_none_is_forgotten(api):
    sources = "".join(path.read_text() for path in NATIVE.glob(f"{api}_*"))
    counted = {re.sub(r"_v\d", "", name) for name in re.findall(r"\b(?:X|ROW)\((\w+)", sources)}
    calls = {re.sub(r"_v\d|_pt[sd]z|_fn$", "", name) for name in declared(*headers_of(api))}
    making = set(filter(MAKES.search, calls))
    patterns = " ".join(LEFT_OUT[api].values()).split()
    excused = {name for name in making for pattern in patterns if fnmatchcase(name, pattern)}
    assert len(making & counted) > 8
    assert sorted(making - counted - excused) == []


def test_no_newer_version_of_a_counted_cuda_call_is_forgotten():
    def newest(names):
        versions = {}
        for name in names:
            base, _, version = re.sub(r"_pt[sd]z$", "", name).partition("_v")
            versions[base] = max(versions.get(base, 1), int(version or 1))
        return versions

    counted = newest(re.findall(r"\bX\((cu\w+)", (NATIVE / "cuda_abi.h").read_text()))
    callbacks = (needs.cuda_headers() / "cupti_driver_cbid.h").read_text()
    offered = newest(re.findall(r"_CBID_(cu[^\W_]+(?:_v\d+)?(?:_pt[sd]z)?)\b", callbacks))
    assert {name: offered[name] for name in counted} == counted
