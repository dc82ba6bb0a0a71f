# The newest Python and CPU build of torch that conda-forge pairs. `make test` has the newest Triton.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu*
  - pip
  - pip:
      - numba
      - nvidia-ml-py
      - psutil
      - pyarrow
      - pyyaml
      - tqdm
      - triton==3.6.0
      - torch_geometric
      - hypothesis
      - pytest
      - scipy
      - matplotlib
