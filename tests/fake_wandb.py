"""A loopback server that answers the queries of W&B's SDK, as far as benchmark.compare makes them."""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.runs, self.asked, self.views, self.is_broken = [], [], [], False

    def add(self, config, rows, state="finished", group=None, tags=(), summary=None):
        rows = [row | {"_step": i, "_runtime": i} for i, row in enumerate(rows)]
        node = {"id": f"s{len(self.runs)}", "name": config.get("run_id", f"r{len(self.runs)}"), "state": state}
        node |= {"displayName": f"run-{len(self.runs)}", "group": group, "tags": list(tags), "sweepName": None}
        node |= {"config": json.dumps({key: {"value": x} for key, x in config.items()}), "systemMetrics": "{}"}
        node |= {"summaryMetrics": json.dumps(summary or {}), "historyLineCount": len(rows), "projectId": "1"}
        node |= {"createdAt": "2027-01-01T00:00:00", "heartbeatAt": "2027-01-01T00:00:00", "user": {"username": "me"}}
        self.runs.append((node | {"historyKeys": {"lastStep": len(rows) - 1, "keys": {}}}, config, rows))

    def answer(self, name, given):
        self.asked.append(name)
        if name in ("Viewer", "GetViewer", "GetDefaultEntity"):
            return {"viewer": {"id": "1", "entity": "lab", "username": "lab", "teams": {"edges": []}, "flags": "{}"}}
        if given.get("project", given.get("projectName", "rl")) != "rl":
            return {"project": None}
        if name == "Runs":
            filters = json.loads(given.get("filters") or "{}")
            found = [node for node, config, _ in self.runs if fits(node, config, filters)]
            start = int(given.get("cursor") or 0)
            page = {"endCursor": str(start + 2), "hasNextPage": start + 2 < len(found)}
            edges = [{"node": x, "cursor": str(i)} for i, x in enumerate(found[start : start + 2], start + 1)]
            return {"project": {"runCount": len(found), "readOnly": False, "runs": {"edges": edges, "pageInfo": page}}}
        if name == "ProjectInternalId":
            return {"project": {"internalId": "1"}}
        if name == "GetProjects":
            node = {"__typename": "Project", "id": "1", "name": "rl", "entityName": "lab", "isBenchmark": False}
            node |= {"createdAt": "2027-01-01T00:00:00", "user": None}
            return {
                "models": {
                    "edges": [{"node": node}],
                    "pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False},
                }
            }
        if name == "upsertView":
            self.views.append(json.loads(given["spec"]))
            view = {"id": "view7", "name": "n", "displayName": given["displayName"], "spec": given["spec"]}
            return {"upsertView": {"view": view | {"project": {"name": "rl", "entityName": "lab"}}}}
        for node, _, rows in (x for x in self.runs if x[0]["name"] in given.values()):
            span = rows[given.get("minStep", 0) : given.get("maxStep")]
            history = {"history": list(map(json.dumps, span)), "historyKeys": node["historyKeys"]}
            return {"project": {"run": history | {"parquetHistory": {"parquetUrls": [], "liveData": rows[:1]}}}}
        return {}


def fits(node, config, filters):
    own = {"group": [node["group"]], "tags": node["tags"]} | {f"config.{key}": [x] for key, x in config.items()}
    return all(any(x in wanted["$in"] for x in own.get(key, [])) for key, wanted in filters.items())


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
        fails = self.server.is_broken and name == "Runs"
        body = (
            {"errors": [{"message": "it is down"}]}
            if fails
            else {"data": self.server.answer(name, request.get("variables") or {})}
        )
        self.send_response(400 if fails else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
