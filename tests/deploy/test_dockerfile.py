"""The Dockerfile, checked by the linter of the Dockerfile language server. Nothing is built."""

from tests.deploy.files import DEPLOY
from tests.deploy.programs import call, check


def test_the_linter_accepts_it_and_refuses_a_planted_mistake(tmp_path):
    assert not check("dockerfile-utils", "lint", DEPLOY / "Dockerfile")
    broken = tmp_path / "Dockerfile"
    broken.write_text((DEPLOY / "Dockerfile").read_text().replace("AS cuda", "AS cpu"))
    assert call("dockerfile-utils", "lint", broken).returncode
