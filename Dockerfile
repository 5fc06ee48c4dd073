# `dashboard` is agentdebug alone, which browses. `with-agent` adds an agent's code, for forks, repairs and resumes:
#
#     docker build --target with-agent --build-context agent=../shop-agent .
ARG PYTHON=3.13

FROM python:${PYTHON}-slim AS build
ARG EXTRAS=mongodb,s3,temporal
COPY . /src
RUN python -m venv /opt/agentdebug \
 && /opt/agentdebug/bin/pip install --no-cache-dir --constraint /src/requirements.lock "/src[${EXTRAS}]"

# The agent has an environment of its own. Every service runs this image, so its .env files are left empty.
FROM python:${PYTHON}-slim AS build-agent
COPY --from=build /src/agentdebug/sdk /sdk
COPY --from=agent . /agent
RUN cd /agent && rm -rf .venv .git && touch .env \
 && find . -type f \( -name '.env*' -o -name '*.env' \) -exec truncate --size 0 {} + \
 && python -m venv .venv && .venv/bin/pip install --no-cache-dir /sdk \
 && if [ -f requirements.txt ]; then .venv/bin/pip install --no-cache-dir --requirement requirements.txt; \
    else .venv/bin/pip install --no-cache-dir --editable .; fi \
 && chmod -R a+rX /agent

FROM python:${PYTHON}-slim AS dashboard
RUN useradd --uid 10001 --no-create-home --home-dir /data agentdebug && install -d -o agentdebug -m 700 /data
COPY --from=build /opt/agentdebug /opt/agentdebug
ENV PATH=/opt/agentdebug/bin:$PATH AGENTDEBUG_HOME=/data PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
EXPOSE 8765
ENTRYPOINT ["agentdebug"]
CMD ["serve", "--host", "0.0.0.0", "--no-link"]

FROM dashboard AS with-agent
COPY --from=build-agent /agent /agent

FROM dashboard
