# From the repository's root:
#   docker build -f deploy/Dockerfile -t lockstep .
#   docker run --gpus all -p 8080:8080 -e LOCKSTEP_API_KEY -v models:/var/lib/lockstep lockstep Qwen/Qwen3.5-0.8B
# With --build-arg GPUS= the image is for the CPU alone, and the CUDA toolkit is not fetched.
FROM debian:12 AS build
ARG GPUS=all
ENV CUDA_HOME=/opt/cuda/nvidia/cu13
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-pip
# NVIDIA's compiler and runtime from PyPI, under the names that CMake looks for.
RUN if [ -n "$GPUS" ]; then \
      pip install --target /opt/cuda 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*' && \
      ln -s lib "$CUDA_HOME/lib64" && ln -s libcudart.so.13 "$CUDA_HOME/lib/libcudart.so"; \
    fi
COPY . /src
RUN LOCKSTEP_CUDA_ARCHITECTURES="$GPUS" /src/tools/package.sh

# The CUDA runtime is linked in, and the NVIDIA container toolkit brings the driver.
FROM debian:12-slim
COPY --from=build /src/build/packages/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates tini /tmp/*.deb && \
    rm -rf /tmp/*.deb /var/lib/apt/lists/* && \
    useradd --uid 10001 --create-home --home-dir /var/lib/lockstep lockstep
USER 10001
ENV HF_HOME=/var/lib/lockstep NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8080
# As process 1, the server would not get SIGTERM while it loads.
ENTRYPOINT ["tini", "--", "lockstep", "serve", "--host", "0.0.0.0"]
