"""One tiny package, `greeter`, as each kind of mirror serves it: a mapping from a path to its content."""

import bz2
import gzip
import hashlib
import io
import json
import zipfile

from tests.images.archives import entry, tar

COMMIT = "c" * 40


def _zip(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def _tar(files):
    return tar(*(entry(name, text.encode()) for name, text in files.items()))


def pom(name, more=""):
    place = f"<groupId>example.corp</groupId><artifactId>{name}</artifactId><version>1.0</version>"
    return f"<project><modelVersion>4.0.0</modelVersion>{place}{more}</project>"


def maven(folder):
    """Beside the library are a parent POM, and a Gradle plugin that is Gradle's own `base` by another id."""
    plugin = {
        "META-INF/gradle-plugins/example.corp.properties": "implementation-class=org.gradle.api.plugins.BasePlugin"
    }
    marker, needs = (
        "example.corp.gradle.plugin",
        pom("greeter").partition("</modelVersion>")[2].removesuffix("</project>"),
    )
    artifacts = {
        "greeter/1.0/greeter-1.0.pom": pom("greeter").encode(),
        "greeter/1.0/greeter-1.0.jar": _zip({"greeting.txt": "hello from maven", **plugin}),
        "parent/1.0/parent-1.0.pom": pom("parent", "<packaging>pom</packaging>").encode(),
        f"{marker}/1.0/{marker}-1.0.pom": pom(
            marker, f"<packaging>pom</packaging><dependencies><dependency>{needs}</dependency></dependencies>"
        ).encode(),
    }
    files = {f"{folder}/example/corp/{path}": content for path, content in artifacts.items()}
    return files | {f"{path}.sha1": hashlib.sha1(content).hexdigest().encode() for path, content in files.items()}


def go(folder):
    name = "corp.example/greeter"
    source = {"go.mod": f"module {name}\n", "greeter.go": 'package greeter\n\nconst Text = "hello from go"\n'}
    return {
        f"{folder}/{name}/@v/list": b"v1.0.0\n",
        f"{folder}/{name}/@v/v1.0.0.info": b'{"Version": "v1.0.0"}',
        f"{folder}/{name}/@v/v1.0.0.mod": source["go.mod"].encode(),
        f"{folder}/{name}/@v/v1.0.0.zip": _zip({f"{name}@v1.0.0/{path}": text for path, text in source.items()}),
    }


def cargo(folder, origin):
    """The crate lies beside the index, which says that it needs a login, as company mirrors do."""
    manifest = '[package]\nname = "greeter"\nversion = "1.0.0"\nedition = "2021"\ndescription = "hello from cargo"\n'
    crate = gzip.compress(
        _tar({"greeter-1.0.0/Cargo.toml": manifest, "greeter-1.0.0/src/lib.rs": 'pub const TEXT: &str = "hello";\n'})
    )
    listed = {"name": "greeter", "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    return {
        f"{folder}/index/config.json": json.dumps({"dl": f"{origin}{folder}/crates", "auth-required": True}).encode(),
        f"{folder}/index/gr/ee/greeter": json.dumps({**listed, "cksum": hashlib.sha256(crate).hexdigest()}).encode(),
        f"{folder}/crates/greeter/1.0.0/download": crate,
    }


def conda(folder):
    index = {"name": "greeter", "version": "1.0", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    index["noarch"] = "generic"
    package = bz2.compress(
        _tar({"info/index.json": json.dumps(index), "info/files": "greeting.txt\n", "greeting.txt": "hello from conda"})
    )
    listed = {**index, "size": len(package), "sha256": hashlib.sha256(package).hexdigest()}
    repodata = {"info": {"subdir": "noarch"}, "packages": {"greeter-1.0-0.tar.bz2": listed}}
    return {
        f"{folder}/conda-forge/noarch/repodata.json": json.dumps(repodata).encode(),
        f"{folder}/conda-forge/noarch/greeter-1.0-0.tar.bz2": package,
    }


def huggingface(folder):
    content = b"hello from huggingface"
    model = json.dumps({"id": "corp/greeter", "sha": COMMIT, "siblings": [{"rfilename": "greeting.txt"}]}).encode()
    tree = [{"type": "file", "path": "greeting.txt", "size": len(content), "oid": hashlib.sha1(content).hexdigest()}]
    return {
        f"{folder}/api/models/corp/greeter": model,
        f"{folder}/api/models/corp/greeter/revision/main": model,
        f"{folder}/api/models/corp/greeter/tree/{COMMIT}": json.dumps(tree).encode(),
        **{f"{folder}/corp/greeter/resolve/{revision}/greeting.txt": content for revision in ("main", COMMIT)},
    }


def serve(files):
    """A handler for an Upstream. Hugging Face's client needs the two headers, and the others ignore them."""

    def handler(call):
        if (content := files.get(call.path)) is None:
            return call.reply("no such file", 404)
        call.reply(content, headers={"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": COMMIT})

    return handler
