# Every swarm on the same budget, network and folds, over several tables, with random search as the control.
# Add your own under methods, as module.Class, and name it as the reference. Use at least ten tables: with
# ten rivals, fewer than nine cannot show a difference.
#   elmtorch compare --config configs/swarm_study.yaml --datasets a.csv,b.csv,c.csv --out runs/swarms
datasets: [wisconsin, pima, statlog, hepatitis, cleveland]
data:
  folds: 5
  repeats: 2
networks: [elm]
methods: [ssa, pso, de, srlpso, gwo, woa, hho, ga, lshade, cmaes, random]
shared:
  hidden: 20
  activation: sigmoid
  ridge: 0.0
  population: 50
  iterations: 100
  fitness: error
  validation: train
baselines: false
reference: ELM-random
