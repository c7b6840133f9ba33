"""Takes Inductor's generated modules apart, keeping only what runs, so that a rank can load them without Inductor."""

import ast
import builtins
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from onerank._torch.triton import GpuKernel, compile_kernel

_DEVICE_SETTERS = ("_DeviceGuard", "set_device", "get_raw_stream")


@dataclasses.dataclass(frozen=True)
class CppKernel:
    name: str
    argument_types: tuple[str, ...]
    source: str


@dataclasses.dataclass(frozen=True)
class _Function:
    text: str
    cpp_kernels: list[str]


class KernelCode:
    """The Python around the kernels of all of a program's regions. Equal kernels are kept once."""

    def __init__(self) -> None:
        self.cpp_kernels: dict[str, CppKernel] = {}  # by source
        self.gpu_binaries = bytearray()
        self._gpu_kernels: dict[str, str] = {}  # their names, by source
        self._preamble: dict[str, None] = {}
        self._functions: dict[str, _Function] = {}

    def source(self) -> str:
        return "\n".join(self._preamble) + "".join(f"\n\n\n{each.text}" for each in self._functions.values()) + "\n"

    def drop(self, rejected: Mapping[str, str]) -> dict[str, str]:
        """Leave out C++ kernels, each given with a reason. Returns the functions that go with them, likewise."""
        dropped = {
            name: rejected[kernel]
            for name, function in self._functions.items()
            for kernel in function.cpp_kernels
            if kernel in rejected
        }
        self._functions = {name: each for name, each in self._functions.items() if name not in dropped}
        self._preamble = {line: None for line in self._preamble if line.partition(" = cpp_kernel(")[0] not in rejected}
        return dropped

    def add(self, module: str) -> str:
        """Take in one module, and return the name of the function that stands for its `call`."""
        statements = ast.parse(module).body
        call = next(each for each in statements if isinstance(each, ast.FunctionDef) and each.name == "call")
        definitions = {name: each for each in statements if each is not call for name in _defined_by(each)}
        preamble: dict[str, None] = {}
        kernels: dict[str, ast.Call] = {}

        def require(node: ast.AST) -> None:
            for name in _free_names(node):
                statement = definitions[name]
                text = ast.unparse(statement)
                if isinstance(statement, ast.Assign) and text.startswith(f"{name} = async_compile."):
                    kernels[name] = statement.value  # type: ignore[assignment]
                elif re.search(r"_inductor\b|ops\.inductor|ops\.prims|= None$", text):
                    raise ValueError(f"its code needs `{name}`, which a loaded program does not have")
                elif isinstance(statement, ast.Assign):
                    require(statement.value)
                    preamble[text] = None
                elif name != "device":
                    preamble[_import_of(statement, name)] = None

        require(call)
        if re.search(r"ops\.(inductor|prims)|_inductor\b", ast.unparse(call)):
            raise ValueError("its code calls an operator that only Inductor defines")
        self._preamble.update(preamble)
        call.name = f"fused{len(self._functions)}"
        shared = {name: self._kernel(node) for name, node in kernels.items()}
        text = ast.unparse(ast.fix_missing_locations(_Rewriter(shared).visit(call)))
        self._functions[call.name] = _Function(text, [e.name for e in shared.values() if isinstance(e, CppKernel)])
        return call.name

    def _kernel(self, definition: Any) -> CppKernel | str:
        first, source = map(ast.literal_eval, definition.args[:2])
        if definition.func.attr == "triton":
            if source not in self._gpu_kernels:
                self._gpu_kernels[source] = self._launcher(compile_kernel(first, source))
            return self._gpu_kernels[source]
        kernel = self.cpp_kernels.setdefault(source, CppKernel(f"kernel{len(self.cpp_kernels)}", tuple(first), source))
        kinds = "".join("p" if "*" in each else "f" if each in ("float", "double") else "i" for each in first)
        self._preamble[f"{kernel.name} = cpp_kernel({kernel.name!r}, {kinds!r})"] = None
        return kernel

    def _launcher(self, kernel: GpuKernel) -> str:
        """Add a function that works out the grid and launches the kernel. Returns its name."""
        name, start = f"triton{len(self._gpu_kernels)}", len(self.gpu_binaries)
        self.gpu_binaries += kernel.binary
        codes = "".join(kernel.parameters.values()) + "P" * kernel.scratch_pointers
        details = kernel.name, (start, len(self.gpu_binaries)), codes, kernel.threads, kernel.shared_bytes
        values = [f"{each}.data_ptr()" if code == "P" else each for each, code in kernel.parameters.items()]
        launch = f"{name}_kernel({', '.join([*kernel.grid, 'stream', *values, *'0' * kernel.scratch_pointers])})"
        body = "".join(f"\n    {line}" for line in (*kernel.grid_statements, launch))
        self._preamble[f"{name}_kernel = gpu_kernel{details!r}"] = None
        self._preamble[f"def {name}({', '.join(kernel.arguments)}, stream):{body}"] = None
        return name


class _Rewriter(ast.NodeTransformer):
    """Calls the shared kernels, and takes the device's index from the rank that runs the code."""

    def __init__(self, kernels: dict[str, CppKernel | str]) -> None:
        self._kernels = kernels

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else getattr(node.func, "attr", "")
        if name == "device":
            return _expression("'cpu'" if "'cpu'" in ast.unparse(node) else "device")
        if name == "run" and isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) in self._kernels:
            node.func = node.func.value
        if name in _DEVICE_SETTERS:
            node.args = [_expression("device.index")]
        if isinstance(kernel := self._kernels.get(name), CppKernel):
            node.args = [
                _expression(f"({ast.unparse(each)}).data_ptr()") if "*" in kind else each
                for kind, each in zip(kernel.argument_types, node.args)
            ]
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        kernel = self._kernels.get(node.id, re.sub(r"^(raw_)?stream\d+$", "stream", node.id))
        return ast.Name(kernel if isinstance(kernel, str) else kernel.name, node.ctx)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return _expression("device") if re.fullmatch(r"cuda:\d+", str(node.value)) else node


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(each.asname or each.name).partition(".")[0] for each in statement.names]
    if isinstance(statement, ast.Assign):
        return [each.id for each in statement.targets if isinstance(each, ast.Name)]
    return []


def _import_of(statement: Any, name: str) -> str:
    """The statement cut down to the one name."""
    names = [each for each in statement.names if (each.asname or each.name).partition(".")[0] == name]
    return ast.unparse(
        ast.ImportFrom(statement.module, names, 0) if hasattr(statement, "module") else ast.Import(names)
    )


def _free_names(node: ast.AST) -> list[str]:
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    local = {each.id for each in names if not isinstance(each.ctx, ast.Load)} | {"args"}
    return [
        name for name in dict.fromkeys(each.id for each in names) if name not in local and not hasattr(builtins, name)
    ]
