# The ELM-SSA paper's comparison: four networks, each trained conventionally and by three swarms, on
# CLAHE, wavelet and PCA features. The four baselines are added, for twenty models in all.
# docs/papers.md maps its outputs to the paper's tables and figures.
#   elmtorch compare --config configs/elm_ssa_study.yaml --data.path SCANS --out runs/study
data:
  path: phantoms
  folds: 5
  repeats: 5
  images: {size: 256, clahe: 2.0, wavelet: haar, level: 3, bands: approximation}
shared:
  scaling: standard
  pca: 0.95
  population: 50
  iterations: 100
  fitness: error
  validation: train
networks:
  elm: {hidden: 50, activation: sigmoid, ridge: 0.0}
  flann: {expansion: trigonometric, terms: 8}
  rbfn: {hidden: 10, learning_rate: 0.5}
  bpnn: {hidden: 10, activation: radbas, learning_rate: 0.9, momentum: 0.3}
methods:
  conventional: {}
  pso:
    swarm_options: {inertia: 0.7, final_inertia: 0.7, damping: 0.1, cognitive: 1.5, social: 2.0}
  de:
    swarm_options: {crossover: 0.2, scale: 0.4}
  # Half the salps lead, as in the inventor's code. With the paper's {leaders: 1}, FLANN and BPNN barely learn.
  ssa: {}
