import json
from pathlib import Path

import pytest
import yaml

from mesh.resources import documents, files, parse

SAMPLE = Path(__file__).with_name("sample.yaml").read_text()
CLEAN = list(yaml.safe_load_all(SAMPLE))
SERVICE = """\
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: %s}
spec: {predictor: {sklearn: {storageUri: "%s"}}}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, **options):
        Path("m.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.read(["m.yaml"], **options)

    return read


def as_kubectl_prints(manifest):
    metadata = manifest["metadata"]
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(manifest)}
    metadata = metadata | {
        "annotations": metadata.get("annotations", {}) | annotations,
        "creationTimestamp": "2024-01-01T00:00:00Z",
        "managedFields": [{"manager": "kubectl", "fieldsV1": {"f:spec": {".": {}}}}],
        "namespace": "serving",
        "resourceVersion": "12",
        "uid": "0",
    }
    return manifest | {"metadata": metadata, "status": {"conditions": []}}


SAVED = {
    "bom": SAMPLE.encode("utf-8-sig"),
    "utf-16 and crlf": SAMPLE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": SAMPLE.encode("utf-16-le"),
    "joined files with marks": SAMPLE.replace("---\n", "---\n\ufeff"),
    "empty documents": "---\n# nothing\n---\n" + SAMPLE.replace("---", "---\n---") + "---\n",
    "no quotes": SAMPLE.replace('"', ""),
    "nulls": SAMPLE.replace("spec:\n", "spec:\n  replicas:\n", 1),
    "anchors": SAMPLE.replace('"1.10"\n      auto', "&v 1.10\n      auto")
    .replace('"1.10"', "*v")
    .replace("      weight: 90", "      <<: &base {name: other, weight: 90}")
    .replace("      weight: 10", "      weight: 10\n      <<: [*base]"),
    "json array": json.dumps(CLEAN, indent="\t"),
    "json stream": "\n".join(map(json.dumps, CLEAN)),
    "json with bare versions": json.dumps(CLEAN)
    .replace('"1.10"', "1.10")
    .replace('"8001"', "8001"),
    "flow style": yaml.safe_dump(CLEAN, default_flow_style=True),
    "kubectl get": yaml.safe_dump(
        {"apiVersion": "v1", "kind": "List", "items": list(map(as_kubectl_prints, CLEAN))}
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_manifests_as_people_save_them_equal_clean_ones(read, form):
    reading = read(SAVED[form])
    assert reading.errors + reading.warnings + reading.notices == []
    assert reading.manifests == CLEAN


def test_unquoted_values_that_are_not_text_mean_what_they_do_to_kubectl():
    (document,) = documents.load(b"[0644, 0x10, 1_000, -1.5, yes, Off, 2024-01-01, 1:30, ~, 1Gi]")
    assert document.value == [420, 16, 1000, -1.5, True, False, "2024-01-01", "1:30", None, "1Gi"]


def test_other_kinds_are_skipped_with_a_notice(read):
    secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\nstringData: {a: hunter2}\n---\n"
    seldon = "apiVersion: mlops.seldon.io/v1alpha1\nkind: Experiment\n---\n"
    reading = read(secret + seldon + SAMPLE)
    assert (reading.manifests, reading.errors) == (CLEAN, [])
    assert reading.notices[0].startswith("m.yaml:1: skipped Secret 's'")
    assert reading.notices[1].startswith("m.yaml:6: skipped Experiment")
    assert "hunter2" not in str(reading.notices)


def test_a_misspelt_field_gets_the_likely_name(read):
    assert read(SAMPLE.replace("autoSelect", "autoselect")).warnings == [
        "m.yaml:1: ServingRuntime 'mlserver-1.x': unknown field "
        "'spec.supportedModelFormats[0].autoselect'; did you mean autoSelect?"
    ]


def test_every_bad_object_is_reported_with_its_place(read):
    reading = read(SAMPLE.replace("s3:", "s4:").replace("weight: 10", "weight: some"))
    assert [error.split(" must")[0].split(" has")[0] for error in reading.errors] == [
        "m.yaml:33: InferenceService 'iris': spec.predictor.model.storageUri",
        "m.yaml:64: Experiment 'trial': spec.candidates[1].weight",
    ]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1200))
BAD = {
    "m.yaml:3: duplicate key 'b'": "a:\n  b: 1\n  b: 2\n",
    "duplicate key 'apiVersion'; is a --- missing": SAMPLE.replace("---\n", ""),
    "m.yaml:2: duplicate key 'a'": '{}\n{"a": 1, "a": 2}',
    "m.yaml:2: bad JSON": '{"a": 1\n"b": 2}',
    "spaces, not tabs": "a:\n\tb: 1\n",
    "non-breaking spaces": "a:\xa01\nb: 2",
    "Markdown fence": f"```yaml\n{SAMPLE}```",
    "cannot be applied; use": "kind: \uff30redictor\uff12\uff12\uff12\uff12\uff12",
    "m.yaml:2: this is not UTF-8": "a: 1\nb: é".encode("latin-1"),
    "m.yaml:2: bad YAML": "a: 1\nb: \x07",
    "has no anchor": "a: &a [*a]",
    "a template": "a: {{ name }}",
    "the tag '!!python/name:os.getcwd'": "a: !!python/name:os.getcwd ''",
    "m.yaml:18: the file holds more than 1,000,000 values": BOMB,
    "with its aliases expanded": f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]",
    "nested more than 32": "a: " + "[" * 100,
    "nest": "a: " + "[" * 100_000,
    "nested more than 32 levels": "[" * 100_000,
    "nested more than 32 levels deep": CHAIN,
    "larger than 16 MiB": "#" * (17 << 20),
    "must be a map": "just words",
    "kind is required": "a: 1",
    "did you mean InferenceService?": "kind: InferenceServce",
    "apiVersion must be serving.kserve.io/v1beta1": SAMPLE.replace("v1beta1", "v1alpha2"),
    "'iris' is also that of another InferenceService, at m.yaml:33": SAMPLE.replace(
        "name: digits\nspec", "name: iris\nspec"
    ),
    "the default 'iris' is also that of another Experiment": "---\n".join(
        [SAMPLE, SAMPLE.split("---\n")[-1].replace("trial", "second")]
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_files_are_refused_with_the_cause(read, cause):
    (error,) = read(BAD[cause]).errors
    assert error.startswith("m.yaml:") and cause in error


def test_an_exact_repeat_counts_once(read):
    reading = read(f"{SAMPLE}---\n{SAMPLE}")
    assert (reading.manifests, reading.errors) == (CLEAN, [])


def test_a_delete_needs_only_kinds_and_names(read):
    assert len(read(SAMPLE.replace("s3:", "s4:"), names_only=True).manifests) == 4
    assert "metadata.name" in read("kind: Predictor", names_only=True).errors[0]


def test_a_folder_gives_its_manifests_in_order(tmp_path):
    for name in ("b.yml", "a.YAML", ".hidden.yaml", "c.txt"):
        (tmp_path / name).write_text(SERVICE % (name, "s3://b/m"))
    (tmp_path / "request.json").write_text('{"inputs": []}')
    reading = files.read([tmp_path, tmp_path / "missing.yaml"])
    assert [each["metadata"]["name"] for each in reading.manifests] == ["a.YAML", "b.yml"]
    assert "request.json:1: skipped" in reading.notices[0]
    assert reading.errors == [f"{tmp_path}/missing.yaml: No such file or directory"]


def test_a_relative_file_uri_starts_at_the_manifests_folder(tmp_path):
    folder = tmp_path.resolve() / "50%25 #é" / "manifests"
    folder.mkdir(parents=True)
    (folder / "latest").symlink_to("v1")
    texts = [SERVICE % ("a", "file://./latest"), SERVICE % ("b", "file://../m.joblib")]
    (folder / "m.yaml").write_text("---\n".join(texts))
    paths = [parse(each).path for each in files.read([folder]).manifests]
    assert paths == [str(folder / "latest"), str(folder.parent / "m.joblib")]
