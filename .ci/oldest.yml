# The oldest releases that pyproject.toml allows. tests/test_versions.py keeps the two in step.
channels: [conda-forge]
dependencies:
  - python=3.10
  - pytorch=2.1.2=cpu*
  - numpy=1.26
  - pip
  - pip:
      - numba==0.59.0
      - nvidia-ml-py==12.535.*
      - psutil==5.9.*
      - pyarrow==15.0.0
      - pyyaml==6.0
      - tqdm==4.60.0
      - triton==3.0.0
      - torch_geometric==2.5.0
      - hypothesis
      - pytest
      - scipy==1.12.0
      - matplotlib==3.7.0
      - setuptools
