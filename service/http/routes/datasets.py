"""Datasets: bytes that are uploaded once, in parallel parts if need be, and used by name."""

from contextlib import ExitStack

from fastapi import FastAPI, Request, Response

from service.core.errors import Problem
from service.engine.dataset_facts import inspect, inspect_if_cheap
from service.engine.engine import Engine
from service.engine.pipeline import Pipeline
from service.engine.receiving import expand_source
from service.engine.request import JobRequest, dataset_reply
from service.formats import media
from service.formats.registry import MEDIA_TYPES
from service.formats.schema import check_length
from service.http.body import Body, headers_of
from service.http.openapi import BINARY, DATA, describe
from service.http.responses import ranged, respond
from service.operations.options import DatasetOptions, JobOptions, PartOptions, Query, RowsOptions, parse_query
from service.storage.dataset import Dataset, Description, new_record
from service.storage.sources import ContentSource, RawLayout, Source, check_empty
from service.storage.uploads import Uploads
from service.workers.queue import QueueTicket

_PART = {MEDIA_TYPES["raw"]: BINARY}


def add_routes(app: FastAPI, engine: Engine) -> None:
    settings, datasets, arena, readiness = engine.settings, engine.datasets, engine.arena, engine.readiness

    def find(request: Request, id: str) -> Dataset:
        parse_query(Query, request.scope["query_string"])
        return datasets.find(request.scope["owner"], id)

    @app.post("/v1/datasets", status_code=201, response_model=Description, openapi_extra=describe(DatasetOptions, DATA))
    async def create_dataset(request: Request) -> Response:
        """Stores the body. With `size` and no body, opens an upload in parts."""
        options = parse_query(DatasetOptions, request.scope["query_string"])
        raw = RawLayout(options.dtype, options.shape, options.value_dtype)
        with Body(request, settings) as body, ExitStack() as held:
            readiness.check_accepting()
            format = media.declared_format(body.media_type, raw.dtype is not None)
            record = new_record(request.scope["owner"], options.size or 0, format, raw)
            uploads = Uploads(datasets, arena, body)
            source: Source = body
            if body.compression and options.size is None:
                held.push(plain := await expand_source(engine.resources, body, body.compression, options.durable))
                source, record.bytes = ContentSource(plain, body.media_type), plain.size
            size = source.size if options.size is None else options.size
            if format == "raw" and options.size is None:
                media.check_really_raw(await source.peek(media.SNIFF_BYTES), body.media_type)
            if format == "raw" and size is not None and (schema := raw.schema(size)):
                check_length(schema, size)
            if isinstance(source, ContentSource):
                dataset = await datasets.keep(record, source.rest()[0], options.durable, options.ttl, arena)
            elif options.size is None:
                dataset = await uploads.whole(record, options.durable, options.ttl)
            else:
                await check_empty(body, "size")
                body.check_size(options.size)
                dataset = await uploads.open(record, options.durable, options.ttl)
        await inspect_if_cheap(engine, dataset)
        return respond(dataset_reply(dataset.describe(), request.scope.get("root_path", "")), 0)

    @app.put("/v1/datasets/{id}", openapi_extra=describe(PartOptions, _PART))
    async def put_part(request: Request, id: str) -> Description:
        """One part of an upload: in any order, in parallel, and safe to repeat."""
        offset = parse_query(PartOptions, request.scope["query_string"]).offset
        dataset = datasets.find(request.scope["owner"], id)
        with Body(request, settings) as body:
            if "content-encoding" in request.headers and body.compression:
                raise Problem("unsupported_format", "A part takes no Content-Encoding. Send the file's own bytes.")
            await Uploads(datasets, arena, body).part(dataset, offset)
        return dataset.describe()

    @app.get("/v1/datasets", openapi_extra=describe())
    async def list_datasets(request: Request) -> list[Description]:
        """The caller's datasets, oldest first."""
        parse_query(Query, request.scope["query_string"])
        return [dataset.describe() for dataset in datasets.owned_by(request.scope["owner"])]

    @app.get("/v1/datasets/{id}", openapi_extra=describe())
    async def describe_dataset(request: Request, id: str) -> Description:
        await inspect(engine, dataset := find(request, id))
        return dataset.describe()

    @app.delete("/v1/datasets/{id}", status_code=204, openapi_extra=describe())
    async def delete_dataset(request: Request, id: str) -> None:
        """Jobs and downloads that have started go on."""
        await datasets.delete(find(request, id))

    @app.get("/v1/datasets/{id}/rows", response_class=Response, openapi_extra=describe(RowsOptions, answer=DATA))
    async def read_rows(request: Request, id: str) -> Response:
        """Some rows or columns, in any format, with nothing computed."""
        asked = parse_query(RowsOptions, request.scope["query_string"])
        options = JobOptions(dataset=id).model_copy(update=dict(asked))
        readiness.check_accepting()
        tenant, accept = engine.tenants[request.scope["owner"]], headers_of(request).get("accept", "")
        with Body(request, settings) as body, QueueTicket(engine.queue, tenant) as ticket, ExitStack() as held:
            pipeline = Pipeline(engine, JobRequest(options, tenant, accept, "", ticket, body), held)
            await body.supervised(pipeline.compute(), None)
            return respond(await pipeline.deliver(), settings.upload_timeout)

    @app.get("/v1/datasets/{id}/data", response_class=Response, openapi_extra=describe(answer=DATA))
    async def download_dataset(request: Request, id: str) -> Response:
        """The bytes as they were stored, or one `Range` of them."""
        dataset = find(request, id)
        headers = {"content-type": dataset.media_type or MEDIA_TYPES["raw"]}
        if (
            dataset.record.format == "raw"
            and (schema := dataset.raw_layout.schema(dataset.record.bytes))
            and schema.size == dataset.record.bytes
        ):
            headers |= media.raw_headers(schema)
        with await datasets.content(dataset) as content:
            return ranged(request, content, headers, id, settings.upload_timeout)
