"""Serves small model-written archives on loopback in place of GLUE's and TREC's, for TFDS's real builders."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

KINDS = ("DESC:def", "ENTY:animal", "ABBR:exp", "HUM:ind", "NUM:date", "LOC:city")


def small_files():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for name in ("train", "dev"):
            rows = "".join(f"{name} caf\xe9 review {at}\t{at % 2}\n" for at in range(8))
            files.writestr(f"SST-2/{name}.tsv", f"sentence\tlabel\n{rows}")
        files.writestr("SST-2/test.tsv", "index\tsentence\n0\ta review\n")
    questions = "".join(f"{kind} question {at} on {kind[:3]} ?\n" for at in range(3) for kind in KINDS).encode()
    return {"SST-2.zip": archive.getvalue(), "train_5500.label": questions, "TREC_10.label": questions}


def mirror(files):
    """From now on, TFDS downloads each of `files` from loopback, and nothing else from anywhere."""
    import requests
    from tensorflow_datasets.core import dataset_builder
    from tensorflow_datasets.core.download import checksums
    from tensorflow_datasets.core.utils import Size

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(files[self.path[1:]])

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    get, load = requests.Session.get, checksums.load_url_infos

    def ours(path):
        names = {url: url.rpartition("/")[2] for url in load(path)}
        return {
            url: checksums.UrlInfo(Size(len(files[name])), hashlib.sha256(files[name]).hexdigest(), name)
            for url, name in names.items()
            if name in files
        }

    def local(session, url, **options):
        return get(session, f"http://127.0.0.1:{server.server_port}/{url.rpartition('/')[2]}", **options)

    requests.Session.get, dataset_builder.download.checksums.load_url_infos = local, ours
