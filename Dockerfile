# The HTTP server. docs/production.md says how to build and run it.
FROM python:3.11-slim

# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists
WORKDIR /source
COPY constraints.txt pyproject.toml README.md ./
# PyPI's build of PyTorch brings gigabytes of CUDA libraries, which a server doesn't use.
RUN pip install --no-cache-dir --constraint constraints.txt torch \
    --index-url https://download.pytorch.org/whl/cpu --no-deps
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[serve]'

# Kernels are compiled for one type of processor. This one has AVX2, and runs on Intel's and AMD's.
ENV NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=+avx,+avx2,+fma
RUN esmm warm-up && useradd --system esmm && install --directory --owner esmm /state

USER esmm
WORKDIR /
EXPOSE 8000
ENTRYPOINT ["esmm", "serve", "--host", "0.0.0.0"]
CMD ["/model/model.esmm"]
