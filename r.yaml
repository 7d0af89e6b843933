mesh: {stage: 2}
stages: {axis: stage}
place: {"w*": {stage: 1}}
limits: {max_device_weights: 600KiB}