import pytest
import torch

KEPT = []


@pytest.fixture(scope="module")
def training():
    layers = torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)
    model = torch.nn.Sequential(*layers).cuda()
    return model, torch.optim.Adam(model.parameters())


def test_training_step(training):
    model, optimiser = training
    optimiser.zero_grad()
    model(torch.randn(32, 64, device="cuda")).square().mean().backward()
    optimiser.step()


def test_convolution():
    layer = torch.nn.Conv2d(3, 16, 3).cuda()
    layer(torch.randn(4, 3, 32, 32, device="cuda")).sum().backward()
    assert layer.weight.grad is not None


def test_pinned_transfer():
    host = torch.ones(1 << 16).pin_memory()
    assert host.to("cuda", non_blocking=True).sum().item() == 1 << 16


def test_side_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        matrix = torch.ones(64, 64, device="cuda")
        assert (matrix @ matrix)[0, 0].item() == 64


def test_graph_capture():
    source = torch.ones(1024, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source * 2
    graph.replay()
    assert result[0].item() == 2


def test_large_temporary():
    assert torch.zeros(1 << 28, dtype=torch.uint8, device="cuda").max().item() == 0


def test_smaller_temporary():
    assert torch.zeros(1 << 26, dtype=torch.uint8, device="cuda").max().item() == 0


def test_tensor():
    scratch = torch.ones(256, device="cuda")
    KEPT.append(scratch + 1)  # leaks device 1024


def test_autograd_graph(training):
    batch = torch.randn(32, 64, device="cuda")
    loss = training[0](batch).sum()  # leaks device some
    KEPT.append(loss)


def test_pinned_tensor():
    KEPT.append(torch.empty(65536, dtype=torch.uint8, pin_memory=True))  # leaks pinned 65536


def test_pinned_tensor_from_a_warm_pool():
    spare = [torch.empty(4096, pin_memory=True) for _ in range(4)]
    KEPT.append(torch.empty(len(spare) << 10, pin_memory=True))  # leaks pinned 16384
