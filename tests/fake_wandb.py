"""A loopback server that keeps what W&B's SDK uploads, and serves it back, as far as our tests make it."""

import gzip
import io
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet

VIEWER = {"id": "1", "entity": "lab", "username": "lab", "teams": {"edges": []}, "flags": "{}"}
PROJECT = {"id": "1", "name": "rl", "entityName": "lab", "entity": {"id": "1", "name": "lab"}}
DAY = "2027-01-01T00:00:00"


@dataclass
class Run:
    id: str
    config: dict = field(default_factory=dict)  # each value under "value", as W&B has it
    lines: list = field(default_factory=list)  # of its history, as JSON
    summary: str = "{}"
    state: str = "running"
    name: str = ""
    group: str | None = None
    tags: list = field(default_factory=list)
    sweep: str | None = None

    @property
    def rows(self):
        """W&B serves a number that is not finite as text."""
        return [json.loads(line, parse_constant=str) for line in self.lines]

    def node(self):
        found = {"id": self.id, "name": self.id, "displayName": self.name, "state": self.state, "group": self.group}
        found |= {"tags": self.tags, "sweepName": None, "projectId": "1", "project": PROJECT, "user": VIEWER}
        found |= {"config": json.dumps(self.config), "summaryMetrics": self.summary, "systemMetrics": "{}"}
        found |= {"createdAt": DAY, "heartbeatAt": DAY, "historyLineCount": len(self.lines)}
        return found | {"historyKeys": {"lastStep": self.rows[-1]["_step"] if self.lines else -1, "keys": {}}}

    def fits(self, filters):
        own = {"group": [self.group], "tags": self.tags} | {f"config.{k}": [x["value"]] for k, x in self.config.items()}
        return all(any(x in wanted["$in"] for x in own.get(key, [])) for key, wanted in filters.items())

    def parquet(self):
        rows = [json.loads(line) for line in self.lines]
        names = {name for row in rows for name, x in row.items() if isinstance(x, int | float)}
        columns = {name: pyarrow.array([row.get(name) for row in rows], pyarrow.float64()) for name in sorted(names)}
        pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
        return file.getvalue()


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.asked = []
        self.views = []
        self.has_parquet = False  # W&B turns a history into parquet some time after its run
        self.failures = {}  # by the name of a query: an HTTP status, or "silence"
        self.is_closing = threading.Event()

    def add(self, config, rows, state="finished", **others):
        """A run that no SDK has uploaded: for a library that we cannot install, or a state that we cannot cause."""
        lines = [json.dumps(row | {"_step": i, "_runtime": i}) for i, row in enumerate(rows)]
        config = {key: {"value": x} for key, x in config.items()}
        count = len(self.runs)
        self.runs[f"r{count}"] = Run(f"r{count}", config, lines, state=state, name=f"run-{count}", **others)

    def upsert(self, given):
        name = given.get("name") or given["id"]
        run = self.runs.setdefault(name, Run(name))
        run.state = "running"
        run.config = json.loads(given["config"]) if given.get("config") else run.config
        run.name = given.get("displayName") or run.name
        run.group = given.get("groupName") or run.group
        run.tags = given.get("tags") or run.tags
        run.sweep = given.get("sweep") or run.sweep
        return {"upsertBucket": {"bucket": run.node(), "inserted": True, "serverSettings": {"serverMessages": []}}}

    def stream(self, run, given):
        files = given.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines[history["offset"] :] = history["content"]
        if summary := files.get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        if given.get("complete"):
            run.state = "failed" if given.get("exitcode") else "finished"

    def page_of_runs(self, given):
        found = [run.node() for run in self.runs.values() if run.fits(json.loads(given.get("filters") or "{}"))]
        start = int(given.get("cursor") or 0)
        page = {"endCursor": str(start + 2), "hasNextPage": start + 2 < len(found)}
        edges = [{"node": x, "cursor": str(i)} for i, x in enumerate(found[start : start + 2], start + 1)]
        return {"project": {"runCount": len(found), "readOnly": False, "runs": {"edges": edges, "pageInfo": page}}}

    def answer(self, name, given):
        if name in ("Viewer", "GetViewer", "GetDefaultEntity"):
            return {"viewer": VIEWER}
        if (given.get("project") or given.get("projectName") or "rl") != "rl":
            return {"project": None}
        if name == "UpsertBucket":
            return self.upsert(given)
        if name == "Runs":
            return self.page_of_runs(given)
        if name == "ProjectInternalId":
            return {"project": {"internalId": "1"}}
        if name == "GetProjects":
            node = PROJECT | {"__typename": "Project", "isBenchmark": False, "createdAt": DAY, "user": None}
            page = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
            return {"models": {"edges": [{"node": node}], "pageInfo": page}}
        if name == "upsertView":
            self.views.append(json.loads(given["spec"]))
            view = {"id": "view7", "name": "n", "displayName": given["displayName"], "spec": given["spec"]}
            return {"upsertView": {"view": view | {"project": PROJECT}}}
        if name == "CreateRunFiles":
            files = [{"name": x, "uploadUrl": f"{self.url}/upload"} for x in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        run = next((run for run in self.runs.values() if run.id in given.values()), None)
        if name == "RunResumeStatus":
            counts = {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "wandbConfig": '{"t": 1}'}
            bucket = run and run.node() | counts | {"historyTail": json.dumps(run.lines[-1:])}
            return {"model": PROJECT | {"bucket": bucket}}
        return {"project": {"run": self.history(run, given) if run else None}}

    def history(self, run, given):
        span = [x for x in run.rows if given.get("minStep", 0) <= x["_step"] < given.get("maxStep", 1e9)]
        exported = {"parquetUrls": [], "liveData": run.rows[:1]}
        if self.has_parquet:
            exported = {"parquetUrls": [f"{self.url}/parquet/{run.id}"], "liveData": []}
        return run.node() | {"history": list(map(json.dumps, span)), "parquetHistory": exported, "stopped": False}


class Handler(BaseHTTPRequestHandler):
    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers.get("Content-Encoding") == "gzip" else content

    def reply(self, content=b"{}", status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_POST(self):
        request = json.loads(self.body())
        if self.path.endswith("/file_stream"):
            self.server.stream(self.server.runs[self.path.split("/")[-2]], request)
            return self.reply()
        name = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
        self.server.asked.append(name)
        failure = self.server.failures.get(name)
        if failure == "silence":
            return self.server.is_closing.wait(120)
        if failure:
            return self.reply(b'{"errors": [{"message": "it is down"}]}', failure)
        self.reply(json.dumps({"data": self.server.answer(name, request.get("variables") or {})}).encode())

    def do_PUT(self):
        self.body()
        self.reply()

    def do_GET(self):
        content = self.server.runs[self.path.rpartition("/")[2]].parquet()
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            part = content[int(span[1]) : int(span[2] or len(content)) + 1]
            where = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(content)}"
            return self.reply(part, 206, **{"Content-Range": where})
        self.reply(content, **{"Accept-Ranges": "bytes"})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
