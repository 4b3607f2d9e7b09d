FROM python:3.13.7-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/rondel && /opt/rondel/bin/pip install --no-cache-dir .

FROM python:3.13.7-slim-bookworm
# A flow with `repo` needs git.
RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home rondel && install -d -o rondel -m 700 /var/lib/rondel
COPY --from=build /opt/rondel /opt/rondel
ENV PATH=/opt/rondel/bin:$PATH RONDEL_HOME=/var/lib/rondel RONDEL_LOG_FORMAT=json RONDEL_MONITOR=0.0.0.0:9464
USER 10001
WORKDIR /home/rondel
EXPOSE 9464
HEALTHCHECK --interval=10s --timeout=8s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["rondel"]
CMD ["worker"]
