"""Takes docs/console.png from a mesh of real models: python -m tests.console.screenshot FILE"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

from tests.support import models
from tests.support.manifests import experiment, runtime, service
from tests.support.mesh import Up

# Trees in each model's forest, which is what sets its size.
FORESTS = {"churn": 90, "credit-risk": 150, "demand-eu": 70, "demand-us": 110, "eta": 50}
FORESTS |= {"fraud": 130, "ranker-a": 100, "ranker-b": 80, "pricing": 60, "spam": 40}
FORESTS |= {f"store-{n:02}": 8 + n * 7 % 30 for n in range(1, 27)}


def forest(folder, name, trees):
    path = folder / name / "model.joblib"
    estimator = RandomForestClassifier(trees, random_state=0)
    models.sklearn_model(path, estimator.fit(*load_digits(return_X_y=True)))
    return path


def fill(mesh, folder):
    container = {"name": "server", "image": "mesh", "command": ["mesh", "runtime"]}
    container["args"] = ["--capacity=44Mi"]
    mesh.client.delete("ServingRuntime", "mesh-builtin")
    mesh.client.apply(runtime("forests", replicas=3, containers=[container]))
    paths = {name: forest(folder, name, trees) for name, trees in FORESTS.items()}
    mesh.ready("forests", "ServingRuntime")
    for name, path in paths.items():
        mesh.client.apply(service(name, path))
        mesh.reaches(name, active="Loaded")
    mesh.client.apply(
        service("demand-apac", folder / "apac.joblib", "tensorflow"),
        experiment("ranker", {"ranker-a": 70, "ranker-b": 30}),
        service("fraud", forest(folder, "fraud-2", 100), canaryTrafficPercent=20),
    )
    mesh.reaches("fraud", target="Loaded")


def main(file):
    with tempfile.TemporaryDirectory() as folder, Up(folder) as mesh, sync_playwright() as driver:
        fill(mesh, Path(folder))
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 800})
        page.goto(mesh.url)
        page.get_by_text("Canary").wait_for()
        page.get_by_text("NoSupportingRuntime").wait_for()
        page.screenshot(path=file)


if __name__ == "__main__":
    main(sys.argv[1])
