"""Builds the C library and the `vmheap` command with Cargo, and puts them in the wheel."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CargoHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        built = self._build()
        for source in [built["libvmheap_c.so"], *Path(self.root, "capi/include").glob("vmheap.h*")]:
            if version == "editable":
                link = Path(self.root, "python/vmheap", source.name)
                link.unlink(missing_ok=True)
                link.symlink_to(source)
            else:
                build_data["force_include"][str(source)] = f"vmheap/{source.name}"
        build_data["shared_scripts"][str(built["vmheap"])] = "vmheap"
        # Nothing links against Python, so one wheel serves every version of it.
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
        build_data["pure_python"] = False

    def _build(self) -> dict[str, Path]:
        if not shutil.which("cargo"):
            raise SystemExit("building vmheap needs Rust, and cargo is not on the PATH; see https://rustup.rs")
        command = ["cargo", "build", "--release", "--locked", "-p", "vmheap-capi", "-p", "vmheap-cli"]
        output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], cwd=self.root)
        files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
        return {path.name: path for path in map(Path, files)}
