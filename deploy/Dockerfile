# From the repository's root: docker build --file deploy/Dockerfile --tag levsgl .
FROM python:3.15-slim
# Compiles any dependency that has no wheel for this Python, and Triton's launchers on a GPU.
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE requirements/dev.txt /source/
COPY levsgl /source/levsgl
COPY programs /source/programs
COPY server /source/server
RUN pip install --no-cache-dir --constraint /source/dev.txt "/source[cpu]" \
    && useradd --create-home --home-dir /data levsgl
USER levsgl
# Downloaded models and their int8 conversions are kept under /data/.cache.
VOLUME /data
WORKDIR /data
ENV LEVSGL_SERVE_HOST=0.0.0.0 LEVSGL_SERVE_JSON_LOGS=true
EXPOSE 8000
HEALTHCHECK --start-period=10m --timeout=60s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
CMD ["levsgl", "serve"]
