FROM python:3.12-slim

COPY pyproject.toml README.md /source/
COPY spanjudge /source/spanjudge
RUN pip install --no-cache-dir /source \
    && useradd --uid 10001 --create-home spanjudge \
    && install --directory --owner spanjudge --mode 700 /data

USER 10001
# Mount your config and your evaluators' code here.
WORKDIR /config
ENV SPANJUDGE_DATA=/data
VOLUME /data
EXPOSE 4317 4318

HEALTHCHECK --interval=15s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:4318'); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
CMD ["spanjudge", "serve", "--http", "0.0.0.0:4318", "--grpc", "0.0.0.0:4317"]
