"""The ELM-SSA paper's pipeline, built by hand from torch modules, beside the networks that it compares.

Run it as ``python examples/paper_pipeline.py``. The images are synthetic, one for each patient. The paper
uses ``population=50`` and ``iterations=100``.
"""

import numpy as np
import torch
from torch import Tensor, nn

from elmtorch import BPNN, ELM, FLANN, RBFN, SwarmOptimizer
from elmtorch.data.images.synthetic import generate_phantom
from elmtorch.transforms import CLAHE, DWT, PCA, Resize, UnitRange, ZScore


def compute_error_rate(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores.argmax(dim=1) != labels).float().mean()


def tune_hidden_layer(elm: ELM, features: Tensor, labels: Tensor, population: int, iterations: int) -> ELM:
    """Search the hidden layer with salps. Each candidate's readout is solved in closed form."""
    optimizer = SwarmOptimizer(
        elm, "ssa", params=["weight", "bias"], population=population, iterations=iterations
    )
    for _ in range(iterations):
        optimizer.step(lambda: compute_error_rate(elm.fit(features, labels)(features), labels))
    return elm


def main(
    image_count: int = 400, size: int = 256, population: int = 20, iterations: int = 20, epochs: int = 300
) -> dict[str, float]:
    """Train on three quarters of the images, and return each model's accuracy on the others."""
    torch.manual_seed(0)
    images = (
        torch.from_numpy(np.stack([generate_phantom(index) for index in range(image_count)]))[:, None] / 255
    )
    labels = torch.arange(image_count) % 2  # an odd phantom has a lesion
    training_count = image_count * 3 // 4
    training_images, test_images = images.tensor_split([training_count])
    training_labels, test_labels = labels.tensor_split([training_count])

    # Every fitted step sees only the training images.
    preprocessing = nn.Sequential(Resize(size), CLAHE(2.0), DWT("haar", 3), nn.Flatten())
    features = preprocessing(training_images)
    for transform in (ZScore(shared=True), PCA(0.95), ZScore(shared=True)):
        preprocessing.append(transform.fit(features))
        features = transform(features)
    unit_range = UnitRange(shared=True).fit(features)

    width = features.shape[1]
    flann = FLANN(width, 2).fit(unit_range(features), training_labels, epochs=epochs)
    networks = {
        "BPNN": BPNN(width, 2).fit(features, training_labels, epochs=epochs),
        "RBFN": RBFN(width, 2).fit(features, training_labels, epochs=epochs),
        "FLANN": nn.Sequential(unit_range, flann),
        "ELM": ELM(width, 2).fit(features, training_labels),
        "ELM-SSA": tune_hidden_layer(ELM(width, 2), features, training_labels, population, iterations),
    }

    accuracies = {}
    for name, network in networks.items():
        model = nn.Sequential(preprocessing, network)  # from pixels to class scores
        accuracies[name] = 1 - compute_error_rate(model(test_images), test_labels).item()
        print(f"{name:8} test accuracy {accuracies[name]:.3f}")
    return accuracies


if __name__ == "__main__":
    main()
