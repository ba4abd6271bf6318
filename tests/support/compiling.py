"""A torch.compile backend that shows which ops a graph holds."""

from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd


def create_recording_backend():
    """The list that gets the code of each forward graph, as the compiler would see it, and the backend."""
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    return graphs, aot_autograd(fw_compiler=record_graph, bw_compiler=lambda graph, _: make_boxed_func(graph))
