# Frozen DINOv2-small features under the default, self-tuned ELM. It downloads the weights on first use.
#   elmtorch cross-validate --config configs/backbone.yaml --data.path SCANS --out runs/backbone
data:
  folds: 5
  repeats: 5
  images: {backbone: dinov2}
model:
  network: elm
