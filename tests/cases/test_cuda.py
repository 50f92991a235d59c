import ctypes
import mmap

import pytest
from building import build
from cuda.bindings import driver, runtime

KEPT = []
MIB = 1 << 20


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    # PyDLL holds the GIL during each call.
    folder = tmp_path_factory.mktemp("cudalib")
    return build(folder, "cudalib.cu", "-cudart", "static", compiler="nvcc", loader=ctypes.PyDLL)


@pytest.fixture(scope="module", autouse=True)
def started():
    ok(runtime.cudaFree(0))


def ok(returned):
    status, *values = returned
    assert int(status) == 0
    return values[0] if values else None


def physical_block():
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    handle = ok(driver.cuMemCreate(2 * MIB, properties, 0))  # leaks device 2097152 in test_mapping
    address = ok(driver.cuMemAddressReserve(2 * MIB, 0, 0, 0))
    ok(driver.cuMemMap(address, 2 * MIB, 0, handle, 0))
    ok(driver.cuMemRelease(handle))
    return address


def test_small_malloc():
    ok(runtime.cudaMalloc(4096))  # leaks device 4096


def test_large_malloc():
    ok(runtime.cudaMalloc(8 * MIB))  # leaks device 8388608


def test_static_runtime(lib):
    assert lib.lose_device_block(4096) == 0  # leaks device 4096


def test_worker_thread(lib):
    assert lib.lose_device_block_on_thread(4096) == 0  # leaks device 4096


def test_async(lib):
    assert lib.lose_async_block(65536) == 0  # leaks device 65536


def test_pinned(lib):
    assert lib.lose_pinned_block(65536) == 0  # leaks pinned 65536


def test_registered():
    KEPT.append(mmap.mmap(-1, 65536))
    address = ctypes.addressof(ctypes.c_char.from_buffer(KEPT[-1]))
    ok(runtime.cudaHostRegister(address, 65536, 0))  # leaks pinned 65536


def test_pitched(lib):
    assert lib.lose_pitched_block(1000, 8) == 0  # leaks device 8192


def test_array(lib):
    assert lib.lose_float_array(64, 64) == 0  # leaks device 16384


def test_mapping():
    physical_block()


def test_stream(lib):
    assert lib.lose_stream() == 0  # leaks cuda.stream 1


def test_event(lib):
    assert lib.lose_event() == 0  # leaks cuda.event 1


def test_graph(lib):
    assert lib.lose_graph() == 0  # leaks cuda.graph 1


def test_module():
    source = b".version 7.0\n.target sm_70\n.address_size 64\n.entry nothing() { ret; }\0"
    ok(driver.cuModuleLoadData(source))  # leaks cuda.module 1


def test_everything_freed(lib):
    assert lib.use_and_free_everything() == 0


def test_mapping_undone():
    address = physical_block()
    ok(driver.cuMemUnmap(address, 2 * MIB))
    ok(driver.cuMemAddressFree(address, 2 * MIB))


def test_ring_of_older_blocks(lib):
    assert lib.turn_ring() == 0


def test_context_destroyed_with_its_memory():
    context = ok(driver.cuCtxCreate(None, 0, 0))
    ok(driver.cuMemAlloc(4096))
    ok(driver.cuStreamCreate(0))
    ok(driver.cuCtxDestroy(context))


@pytest.fixture(scope="module")
def stream():
    return ok(driver.cuStreamCreate(1))


def small_array():
    shape = driver.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.Height, shape.NumChannels = 16, 16, 1
    shape.Format = driver.CUarray_format.CU_AD_FORMAT_FLOAT
    shape.Flags = driver.CUDA_ARRAY3D_SURFACE_LDST
    return ok(driver.cuArray3DCreate(shape))


@pytest.fixture(scope="module")
def image():
    description = driver.CUDA_RESOURCE_DESC()
    description.resType = driver.CUresourcetype.CU_RESOURCE_TYPE_ARRAY
    description.res.array.hArray = small_array()
    return description


def test_texture(image):
    ok(driver.cuTexObjectCreate(image, driver.CUDA_TEXTURE_DESC(), None))  # leaks cuda.texture 1


def test_surface(image):
    ok(driver.cuSurfObjectCreate(image))  # leaks cuda.surface 1


def test_address_range():
    ok(driver.cuMemAddressReserve(2 * MIB, 0, 0, 0))  # leaks cuda.address-range 1


def test_ring_of_older_arrays(ring=[]):  # noqa: B006
    ring += [small_array() for _ in range(501 - len(ring))]
    ok(driver.cuArrayDestroy(ring.pop(0)))


@pytest.fixture(scope="module")
def host_pool():
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
    properties.maxSize = 64 * MIB
    return ok(driver.cuMemPoolCreate(properties))


def test_host_pool(host_pool, stream):
    ok(driver.cuMemAllocFromPoolAsync(4096, host_pool, stream))  # leaks pinned 4096


def allocating_graph(stream):
    ok(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode(0)))
    block = ok(driver.cuMemAllocAsync(MIB, stream))  # leaks device 1048576 in test_graph_memory
    graph = ok(driver.cuStreamEndCapture(stream))
    runnable = ok(driver.cuGraphInstantiate(graph, 0))
    ok(driver.cuGraphDestroy(graph))
    return runnable, block


def test_graph_memory(stream):
    runnable, _ = allocating_graph(stream)
    ok(driver.cuGraphLaunch(runnable, stream))
    ok(driver.cuGraphExecDestroy(runnable))


@pytest.fixture(scope="module")
def older_graph(stream):
    return allocating_graph(stream)


def test_beside_an_older_graph(older_graph, stream):
    runnable, block = older_graph
    ok(driver.cuGraphLaunch(runnable, stream))
    ok(driver.cuMemFreeAsync(block, stream))
    ok(driver.cuMemAlloc(4096))  # leaks device 4096
