import pytest

from loadbench.backend import Request, registry
from loading import epoch, load_split
from pictures import identify

pytestmark = pytest.mark.needs("dali")


@pytest.mark.parametrize("train", [True, False])
def test_the_gpu_decoder_is_given_its_share_and_its_hints(folder, train):
    from nvidia.dali import Pipeline

    from loadbench_backends.dali import graph

    options = registry.resolve_options("dali", {"hw_decoder_load": "0.75"})
    request = Request(data=load_split(folder, "folder"), train=train, options=options)
    with Pipeline(batch_size=4, num_threads=1, device_id=None):
        encoded, _ = graph.read(request, 0)
        decoder = graph.decode(encoded, request, on_gpu=True)
    assert decoder.device == "gpu"
    given = {
        "hw_decoder_load": 0.75,
        "preallocate_width_hint": 5980,
        "preallocate_height_hint": 6430,
    }
    schema = decoder.source._op.schema
    for name, value in given.items():
        assert schema.HasArgument(name)
        assert not schema.IsDeprecatedArg(name)
        assert decoder.source._op._init_args[name] == value


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.3, 1.0])
def test_each_swept_share_decodes_the_right_pictures(folder, share):
    data = load_split(folder, "folder")
    batches = epoch("dali", data, options={"hw_decoder_load": share}, device="cuda")
    assert len(batches) == 12
    for images, labels in batches:
        assert [label for _, label in identify(images.cpu())] == labels.tolist()
