# Layouts found by dtx plan.
# On the fullest device: 256.0 KiB of weights, 260.0 KiB at the peak.
# serving_default: about 657 ms a call; 262.7 kFLOP a device; 6,144 bytes in 3 collectives.
# Its stages are idle for 60% of that time.
# Rates: 1.0 MFLOP/s; 10 GB/s along stage; 5 us a collective.
# By this estimate, the best of all candidates would save at most 0.1%.
mesh: {stage: 4}
stages: {axis: stage, micro_batches: 64}
shapes:
  x: [2, 256]
inputs:
  x: replicated
