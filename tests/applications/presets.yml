tiny: &tiny
  model:
    layers: 2
    eval: true
    precision: float32
    attention:
      heads: 4
  training:
    steps: 10
    optimizer:
      name: adamw
      learning_rate:
        maximum: 5e-6
  execution:
    available_memory_proportion: [0.4, 0.25]
  checkpoint:
    save: runs/tiny
    load: null

release:
  "tiny":
    <<: *tiny
  "large":
    <<: *tiny
    model:
      layers: 28
