"""The image transforms compose with torchvision's v2 transforms, and compile to one graph."""

import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import elmtorch
from elmtorch import CLAHE, DWT, Grey, InputError, Resize
from elmtorch.swarms import SWARMS

IMAGE = torch.rand(3, 24, 20, generator=torch.Generator().manual_seed(0))
TRANSFORMS = [Grey(), Resize(16), CLAHE(tiles=2), DWT("db2", 2, "all")]


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: type(transform).__name__)
def test_compose_transforms_only_the_image_of_a_sample(transform):
    pipeline = v2.Compose([v2.Identity(), transform])
    expected = transform(IMAGE)
    image, label = pipeline(IMAGE, 1)
    assert image.equal(expected) and label == 1

    sample = {"label": torch.tensor(1), "image": IMAGE, "weights": IMAGE * 2, "meta": {"patient": "P1"}}
    output = pipeline(sample)
    assert output["image"].equal(expected) and sample["image"] is IMAGE
    assert output["label"] is sample["label"] and output["weights"] is sample["weights"]
    assert output["meta"] == {"patient": "P1"}

    weights, *views = pipeline(IMAGE, tv_tensors.Image(IMAGE), tv_tensors.Image(IMAGE))
    assert weights is IMAGE
    assert all(isinstance(view, tv_tensors.Image) and view.equal(expected) for view in views)


def test_resize_moves_masks_and_boxes_with_the_image():
    mask = tv_tensors.Mask((IMAGE[:1] > 0.5).to(torch.uint8))
    boxes = tv_tensors.BoundingBoxes([[5, 6, 10, 12]], format="XYXY", canvas_size=(24, 20))
    resized_mask, image, resized_boxes = Resize(40)(mask, IMAGE, boxes)
    assert image.shape == (3, 40, 40)
    assert resized_mask.equal(v2.Resize((40, 40))(mask))
    assert resized_boxes.tolist() == [[10, 10, 20, 20]]


def test_sample_without_an_image_tensor_raises():
    with pytest.raises(InputError, match=r"\['Image', 'int'\].*ToImage"):
        Grey()(Image.new("L", (8, 8)), 1)


def test_transforms_compile_to_one_graph():
    pipeline = v2.Compose(TRANSFORMS)
    compiled = torch.compile(pipeline, fullgraph=True, backend="eager")
    assert compiled({"image": IMAGE, "label": 1})["image"].equal(pipeline(IMAGE))


def test_compiled_dwt_takes_a_second_image_size():
    compiled = torch.compile(DWT("haar", 1), fullgraph=True, backend="eager")
    for image in (IMAGE, IMAGE[:, :12, :10]):
        torch.testing.assert_close(compiled(image), 2 * torch.nn.functional.avg_pool2d(image, 2))


def test_every_builtin_swarm_imports_from_the_top_level():
    for swarm_class in SWARMS.values():
        if swarm_class.__module__.startswith("elmtorch."):
            assert getattr(elmtorch, swarm_class.__name__) is swarm_class
