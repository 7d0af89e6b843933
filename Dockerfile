# dtx for a CI job or a server. See docs/getting-started/install.md.
FROM python:3.13-slim AS build

# tensorflow-cpu is much the smaller, but has no build for ARM. There, pass --build-arg TENSORFLOW=tensorflow.
ARG TENSORFLOW=tensorflow-cpu
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml README.md ./
COPY dtx dtx
# tensorflow-serving-api would bring the full tensorflow along, so it is installed by itself.
RUN sed -i -e "s/\"tensorflow>/\"${TENSORFLOW}>/" -e '/"tensorflow-serving-api/d' pyproject.toml \
    && python -m venv /opt/dtx \
    && /opt/dtx/bin/pip install --no-cache-dir ".[serve]" ".${EXTRAS}" \
    && /opt/dtx/bin/pip install --no-cache-dir --no-deps tensorflow-serving-api

FROM python:3.13-slim

RUN useradd --create-home --uid 1000 dtx && install -d -o dtx -g dtx /data
COPY --from=build /opt/dtx /opt/dtx
ENV PATH=/opt/dtx/bin:$PATH
USER 1000
WORKDIR /data
EXPOSE 8500 8501
ENTRYPOINT ["dtx"]
CMD ["--help"]
