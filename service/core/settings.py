"""Each setting is a `SORTYARD_` variable and a flag of `sortyard serve`."""

import os
import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

Size = Annotated[ByteSize, Field(gt=0), AfterValidator(int)]

_DEFAULT_PORT = 8000


def _user_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(fallback)) / "sortyard"


def scheduler_address(text: str) -> str:
    match = re.fullmatch(r"(tcp://|tls://)?(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})/?", text, re.ASCII)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError("use tls://HOST:PORT or tcp://HOST:PORT")
    return f"{match[1] or 'tcp://'}{match[2]}:{match[3]}"


def _cluster(text: str) -> str:
    if not text.startswith("local:"):
        return scheduler_address(text)
    if not re.fullmatch(r"local:[1-9][0-9]{0,2}", text):
        raise ValueError("use local:N, for 1 to 999 workers")
    return text


def _root_path(text: str) -> str:
    if not re.fullmatch(r"(/(?!\.+(/|$))[\w.~-]+)*/?", text, re.ASCII):
        raise ValueError("use a path such as /sortyard, of letters, digits and . _ ~ -")
    return text.rstrip("/")


def _object_roots(text: object) -> object:
    if not isinstance(text, str):
        return text
    roots = tuple(root.strip().removesuffix("/") for root in text.split(",") if root.strip())
    if not all(re.fullmatch(r"s3://\w[\w.-]*(/(?!\.\.?(/|$))[^/]+)*", root) for root in roots):
        raise ValueError("use s3://BUCKET or s3://BUCKET/PREFIX, with commas between")
    return roots


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SORTYARD_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(_DEFAULT_PORT, ge=0, le=65535, description="port to listen on")
    socket: Path | None = Field(None, description="Unix socket to listen on as well, for shared memory")
    root_path: Annotated[str, AfterValidator(_root_path)] | None = Field(None, description="prefix that a proxy strips")
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="auto, cuda or cpu")
    device_memory_limit: Size | None = Field(None, description="budget on the card, such as 2GiB")
    host_memory_limit: Size | None = Field(None, description="budget for data in host memory")
    disk_limit: Size | None = Field(None, description="budget for durable datasets, jobs and scratch files")
    max_body_bytes: Size | None = Field(None, description="largest request body")
    spill: bool = Field(False, description="run a job that does not fit in pieces, unless it says otherwise")
    memory_wait: float = Field(60, ge=0, description="seconds for which a request waits for host memory")
    queue_size: PositiveInt = Field(256, description="jobs admitted at once")
    job_timeout: PositiveFloat = Field(3600, description="seconds from the end of an upload to its answer")
    job_ttl: PositiveFloat = Field(86_400, description="seconds for which a finished asynchronous job is kept")
    upload_timeout: PositiveFloat = Field(30, description="seconds for which a transfer may stall")
    heartbeat_timeout: PositiveFloat = Field(10, description="seconds until a silent worker is replaced")
    drain_timeout: float = Field(25, ge=0, description="seconds for requests to finish after SIGTERM")
    max_restarts: int = Field(8, ge=0, description="worker deaths in a row before /healthz fails")
    cache_dir: Path = Field(
        default_factory=lambda: _user_folder("XDG_CACHE_HOME", "~/.cache"),
        description="folder for compiled kernels",
    )
    state_dir: Path = Field(
        default_factory=lambda: _user_folder("XDG_STATE_HOME", "~/.local/state"),
        description="folder for durable datasets, jobs and scratch files",
    )
    data_root: Path | None = Field(None, description="folder open to path and out_path")
    object_roots: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_object_roots)] = Field(
        (), description="prefixes in S3 open to path and out_path"
    )
    cluster: Annotated[str, AfterValidator(_cluster)] | None = Field(
        None, description="a Dask scheduler's address, or local:N to start N workers here"
    )
    api_keys: SecretStr | None = Field(None, description="name:secret,...")
    api_keys_file: Path | None = Field(None, description="file of name:secret entries")
    tenant_queue_size: PositiveInt | None = Field(None, description="places in the queue for each key")
    tenant_memory_limit: Size | None = Field(None, description="host memory for each key")
    tenant_disk_limit: Size | None = Field(None, description="disk for each key's datasets and jobs")
    no_auth: bool = Field(False, description="allow listening off loopback without keys")
    tls_cert_file: Path | None = Field(None, description="PEM certificate chain; turns on HTTPS")
    tls_key_file: Path | None = Field(None, description="PEM private key, unless it is in the certificate's file")
    tls_client_ca_file: Path | None = Field(None, description="PEM authorities; callers must show a certificate")
    log_format: Literal["text", "json"] = Field("text", description="text or json")
    access_log: bool = Field(False, description="log a line for each request")
    debug_sync: bool = Field(False, description="synchronise and check after every kernel launch")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        # Kubernetes sets SORTYARD_PORT=tcp://... in every pod beside a Service named sortyard.
        return _DEFAULT_PORT if isinstance(value, str) and value.startswith("tcp://") else value


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
