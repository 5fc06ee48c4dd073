"""Threads whose state points to S3, and a real SeaweedFS."""

import hashlib
import json
from contextlib import ExitStack, contextmanager, suppress

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from tests.support.servers import free_port, installed, running, server_folder, wait_for

SECRET = "reader-Pw7qL2xZ"


def pointer(key, data, **more):
    return {"uri": f"s3://payloads/{key}", "sha256": hashlib.sha256(data).hexdigest(), "size": len(data), **more}


def record(path, threads):
    """Each thread's state is what one node wrote."""
    for thread_id, values in threads.items():
        graph = StateGraph(TypedDict("State", dict.fromkeys(values, object)))
        graph.add_node("store", lambda _, values=values: values).add_edge(START, "store")
        with SqliteSaver.from_conn_string(str(path)) as saver:
            graph.compile(saver).invoke({}, {"configurable": {"thread_id": thread_id}})
    return path


def table(endpoint, secret=SECRET, more=""):
    keys = f'access_key_id = "reader"\nsecret_access_key = "{secret}"'
    return f'[buckets.payloads]\nendpoint = "{endpoint}"\n{keys}\n{more}\n'


@contextmanager
def seaweedfs():
    """Its address, and a client that may write to the versioned bucket `payloads`."""
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    rights = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read"]}
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
        for name, actions in rights.items()
    ]
    with server_folder() as folder:
        (folder / "identities.json").write_text(json.dumps({"identities": identities}))
        command = [installed("seaweedfs", "weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-filer", "-s3", "-s3.port.iceberg=0", "-s3.config=identities.json"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.preStopSeconds=0"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with running(command, ports["s3.port"], cwd=folder) as process, ExitStack() as ending:
            ending.callback(process.kill)  # it takes half a minute to stop by itself
            url = f"http://127.0.0.1:{ports['s3.port']}"
            options = Config(s3={"addressing_style": "path"}, proxies={}, defaults_mode="legacy")
            keys = {"aws_access_key_id": "writer", "aws_secret_access_key": SECRET}
            writer = Session().create_client("s3", "us-east-1", endpoint_url=url, config=options, **keys)

            def made():
                with suppress(BotoCoreError, ClientError):
                    return writer.create_bucket(Bucket="payloads")

            wait_for(made, what="the bucket")
            writer.put_bucket_versioning(Bucket="payloads", VersioningConfiguration={"Status": "Enabled"})
            yield url, writer
