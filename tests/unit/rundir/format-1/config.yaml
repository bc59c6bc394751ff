daskslurm:
  start-timeout: 10m
  fabric-check: off
  worker-env: {NUMBA_CACHE_DIR: /tmp/numba}
  preset: gpu
  presets:
    gpu: {partition: gpu, gpus-per-node: 4, time: "2:00:00", mode: ib, setup: [module load ucx]}
distributed:
  worker: {memory: {target: 0.5}}
