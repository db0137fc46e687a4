from itertools import product

import yaml

from tests.support import ROOT


def rights(path):
    """On our kinds. Kubernetes' own roles have the rest."""
    documents = yaml.safe_load_all((ROOT / "deploy" / path).read_text())
    return {
        right
        for document in documents
        for rule in document.get("rules", ())
        for right in product(rule["apiGroups"], rule["resources"], rule["verbs"])
        if right[0].startswith("serving.")
    }


def test_a_namespaces_admin_holds_the_rights_that_installing_there_grants():
    assert set() < rights("base/rbac.yaml") <= rights("crds/user-roles.yaml")
