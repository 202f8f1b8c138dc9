"""A mock of the Hugging Face Hub on the loopback address, serving directories as repositories."""

import base64
import hashlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0" * 20
ROUTE = re.compile(
    r"/(?:api/)?(?:datasets/|models/)?(?P<name>[^/]+/[^/]+)"
    r"(?:/(?P<action>resolve|revision|tree|paths-info|preupload|commit)/[^/]+(?:/(?P<path>.*))?)?"
)
ERROR_MESSAGES = {
    400: "Invalid metadata in README.md",
    401: "Invalid username or password.",
    403: "Please enable access to public gated repositories in your fine-grained token settings",
    404: "Sorry, we can't find the page you are looking for.",
    429: "We had to rate limit your IP",
    503: "Service temporarily overloaded",
}


class MockHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.downloads = []
        self.created = {}
        self.upload_root = None
        self.should_fail = lambda path, start: False  # whether to truncate a download, as a broken connection does
        self.get_error_status = lambda method, url: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that has read enough closes the connection."""


def describe_entry(root, path):
    name = path.relative_to(root).as_posix()
    oid = hashlib.sha1(name.encode()).hexdigest()
    return {"type": "directory" if path.is_dir() else "file", "path": name, "size": path.stat().st_size, "oid": oid}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        common_headers = {"Content_Length": len(body), "X_Repo_Commit": COMMIT, "X_Request_Id": f"Root={uuid.uuid4()}"}
        for name, value in (common_headers | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_hub_error(self, status, **headers):
        """The Hub sends its message both as a header and as JSON."""
        message = ERROR_MESSAGES[status]
        self.send_reply(status, {"error": message}, X_Error_Message=message, **headers)

    def do_GET(self):
        if status := self.server.get_error_status(self.command, self.path):
            return self.send_hub_error(status)
        url = urlsplit(self.path)
        route = ROUTE.fullmatch(unquote(url.path))
        if not route or route["name"] not in self.server.repositories:
            return self.send_hub_error(404, X_Error_Code="RepoNotFound")
        root = Path(self.server.repositories[route["name"]])
        path = root / (route["path"] or "")
        if route["action"] in (None, "revision"):
            files = [{"rfilename": describe_entry(root, file)["path"]} for file in root.rglob("*") if file.is_file()]
            request = self.server.created.get(route["name"], {})
            private = bool(request.get("private") or request.get("visibility") == "private")
            return self.send_reply(200, {"id": route["name"], "sha": COMMIT, "siblings": files, "private": private})
        if route["action"] == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            names = (json.loads(body) if body.startswith("{") else parse_qs(body))["paths"]
            return self.send_reply(200, [describe_entry(root, root / name) for name in names if (root / name).exists()])
        if route["action"] == "tree" and path.is_dir():
            children = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
            return self.send_reply(200, [describe_entry(root, child) for child in sorted(children)])
        if route["action"] == "resolve" and path.is_file():
            return self.send_file(path)
        return self.send_hub_error(404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        hub = self.server
        if route["action"] == "paths-info":
            return self.do_GET()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if hub.upload_root is None:
            return self.send_hub_error(401)
        if status := hub.get_error_status(self.command, self.path):
            return self.send_hub_error(status)
        if self.path == "/api/validate-yaml":
            return self.send_reply(200, {})
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            hub.created.setdefault(name, request)
            hub.repositories[name] = hub.upload_root
            return self.send_reply(200, {"url": f"{hub.url}/{name}"})
        if route["action"] == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_reply(200, {"files": [file | regular for file in json.loads(body)["files"]]})
        for part in map(json.loads, body.splitlines()):
            if part["key"] == "file":
                (hub.upload_root / part["value"]["path"]).write_bytes(base64.b64decode(part["value"]["content"]))
        return self.send_reply(200, {"commitUrl": f"{hub.url}/{route['name']}/commit/{COMMIT}", "commitOid": COMMIT})

    def send_file(self, path):
        content = path.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        start = int(span[1])
        end = int(span[2] or len(content)) + 1
        if self.command == "GET":
            self.server.downloads.append(path.name)
            if self.server.should_fail(path, start):
                end = start
        status = 206 if "Range" in self.headers else 200
        return self.send_reply(status, content[start:end], ETag=f'"{hashlib.sha1(content).hexdigest()}"')


def write_glue_repository(root, tsv_directory, task_names):
    """Convert GLUE's TSV files to the layout of nyu-mll/glue."""
    import datasets

    from cramming_sas.tasks.glue import GLUE_TASKS
    from cramming_sas.tasks.readers import read_split

    configs = []
    for task in map(GLUE_TASKS.get, task_names):
        for split in task.split_sizes:
            examples = read_split(str(tsv_directory), task, split)
            names = [aliases[0] for aliases in task.text_columns]
            columns = dict(zip(names, zip(*examples.texts, strict=True), strict=True))
            columns |= {"label": examples.labels, "idx": range(len(examples))}
            datasets.Dataset.from_dict(columns).to_parquet(root / task.name / f"{split}-00000-of-00001.parquet")
        files = [{"split": split, "path": f"{task.name}/{split}-*"} for split in task.split_sizes]
        configs.append({"config_name": task.name, "data_files": files})
    (root / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
