"""The small language that the native code is written in.

A function here does not compute: it *writes* LLVM code, which Numba then compiles. An `Int` is an
integer of the running program, and `loop` and `when` are its `for` and `if`. Python's own `for` and
`if` run while the code is written, so they unroll and specialise it. Writing LLVM code directly
avoids Numba's type inference, which took ten times as long as LLVM's compilation.
"""

import contextlib
import contextvars
import ctypes
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, Union

from llvmlite import ir

Value: TypeAlias = Any
"""One of LLVM's values."""
Word: TypeAlias = Union["Int", int]

WORD = ir.IntType(64)
_builder: contextvars.ContextVar[Any] = contextvars.ContextVar("builder")


def builder() -> Any:
    """llvmlite's builder for the function that is being written."""
    return _builder.get()


def write_function(function: ir.Function, body: Callable[..., "Word | None"]) -> None:
    """Writes the body of a C function of 64-bit words. It returns what `body` does, or 0."""
    token = _builder.set(ir.IRBuilder(function.append_basic_block()))
    try:
        result = body(*map(Int, function.args))
        return_(0 if result is None else result)
    finally:
        _builder.reset(token)


def raw(x: Word) -> Value:
    return x.value if isinstance(x, Int) else WORD(int(x))


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[["Int", Word], "Int"]:
    def operator(a: "Int", b: Word) -> "Int":
        operands = (raw(b), raw(a)) if swapped else (raw(a), raw(b))
        return Int(getattr(builder(), instruction)(*operands))

    return operator


def _comparison(sign: str) -> Any:
    return lambda a, b: Int(builder().zext(builder().icmp_signed(sign, raw(a), raw(b)), WORD))


class Int:
    """A 64-bit integer or address. A comparison gives 0 or 1. `//` and `%` are unsigned."""

    def __init__(self, value: Value) -> None:
        self.value = value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", swapped=True)
    __mod__, __rshift__ = _arithmetic("urem"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("An `Int` has no value until the code runs: use `when` or `select`.")


def truth(condition: Word) -> Value:
    return builder().icmp_unsigned("!=", raw(condition), WORD(0))


def select(condition: Word, a: Word, b: Word) -> Int:
    return Int(builder().select(truth(condition), raw(a), raw(b)))


def minimum(a: Int, b: Word) -> Int:
    return select(a < b, a, b)


def maximum(a: Int, b: Word) -> Int:
    return select(a > b, a, b)


def below(index: Int, size: Word) -> Int:
    """Whether `0 <= index < size`."""
    return Int(builder().zext(builder().icmp_unsigned("<", raw(index), raw(size)), WORD))


def reserve(kind: ir.Type, count: int = 1) -> Value:
    """Reserves room on the stack. LLVM keeps it in registers if it can."""
    b = builder()
    block, entry = b.block, b.function.entry_basic_block
    b.position_at_start(entry)
    room = b.alloca(kind, count)
    b.position_at_end(block)
    return room


class Variable:
    """An integer that changes as the code runs."""

    def __init__(self, initial: Word) -> None:
        self._room = reserve(WORD)
        self.set(initial)

    def get(self) -> Int:
        return Int(builder().load(self._room))

    def set(self, x: Word) -> None:
        builder().store(raw(x), self._room)

    def add(self, x: Word) -> None:
        self.set(self.get() + x)


def when(condition: Word) -> contextlib.AbstractContextManager[Any]:
    return builder().if_then(truth(condition))


def either(condition: Word) -> contextlib.AbstractContextManager[Any]:
    """Writes an if-else: `with either(c) as (then, otherwise)`, then a `with` for each branch."""
    return builder().if_else(truth(condition))


@contextlib.contextmanager
def as_long_as(condition: Callable[[], Word]) -> Iterator[None]:
    b = builder()
    test, body, end = (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    b.cbranch(truth(condition()), body, end)
    b.position_at_end(body)
    yield
    b.branch(test).set_metadata("llvm.loop", _loop_hints(b.module, test.name))
    b.position_at_end(end)


def _loop_hints(module: ir.Module, name: str) -> Value:
    """Tells LLVM not to unroll or vectorise a loop. Our loops are short and already use vectors."""
    hints = ["llvm.loop.unroll.disable"], ["llvm.loop.vectorize.enable", ir.IntType(1)(0)]
    node = module.add_metadata([name])
    node.operands = node, *map(module.add_metadata, hints)  # a loop's node starts with itself
    return node


def loop(start: Word, stop: Word, stride: Word = 1) -> Iterator[Int]:
    """`for i in loop(...)` is the running program's `for i in range(...)`."""
    counter = Variable(start)
    with as_long_as(lambda: counter.get() < stop):
        i = counter.get()
        yield i
        counter.set(i + stride)


def return_(result: Word) -> None:
    builder().ret(raw(result))


def pointer(address: Word, kind: ir.Type) -> Value:
    return builder().inttoptr(raw(address), kind.as_pointer())


class Ints:
    """An array of signed integers at an address."""

    def __init__(self, address: Word, bits: int = 64) -> None:
        self._kind = ir.IntType(bits)
        self._first = pointer(address, self._kind)

    def __getitem__(self, index: Word) -> Int:
        b = builder()
        return Int(b.sext(b.load(b.gep(self._first, [raw(index)])), WORD))

    def __setitem__(self, index: Word, x: Word) -> None:
        b = builder()
        b.store(b.trunc(raw(x), self._kind), b.gep(self._first, [raw(index)]))


def stack_words(count: int) -> Int:
    """The address of words on the stack, which start as zeros."""
    address = Int(builder().ptrtoint(reserve(WORD, count), WORD))
    call("memset", address, 0, 8 * count)
    return address


class Record:
    """A `ctypes` structure or array at an address. Reading a member loads; setting it stores."""

    address: Int

    def __init__(self, kind: Any, address: Int) -> None:
        vars(self).update(kind=kind, address=address)

    @classmethod
    def on_stack(cls, kind: Any) -> "Record":
        return cls(kind, stack_words(-(-ctypes.sizeof(kind) // 8)))

    def address_of(self, name: str) -> Int:
        return self.address + getattr(self.kind, name).offset

    def __getattr__(self, name: str) -> Any:
        return _member(_members(self.kind)[name], self.address_of(name))

    def __setattr__(self, name: str, x: Word) -> None:
        Ints(self.address_of(name), 8 * getattr(self.kind, name).size)[0] = x

    def __getitem__(self, index: Word) -> Any:
        """Indexes an array. A structure is treated as the first element of an array."""
        kind = getattr(self.kind, "_type_", self.kind)
        return _member(kind, self.address + index * ctypes.sizeof(kind))

    def loaded(self) -> Any:
        """Loads every member now. LLVM would otherwise load one again after each store."""

        def whole(member: Any) -> Any:
            return member.loaded() if isinstance(member, Record) else member

        if issubclass(self.kind, ctypes.Array):
            return [whole(self[index]) for index in range(self.kind._length_)]
        members = {name: whole(getattr(self, name)) for name in _members(self.kind)}
        return types.SimpleNamespace(**members)


def _members(kind: Any) -> dict[str, Any]:
    return dict(field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))


def _member(kind: Any, address: Int) -> Any:
    if issubclass(kind, ctypes.Structure | ctypes.Array):
        return Record(kind, address)
    return Ints(address, 8 * ctypes.sizeof(kind))[0]


def declared(name: str, result: ir.Type, *parameters: ir.Type) -> Value:
    """A function of LLVM, the C library or Python's C API."""
    module = builder().module
    return module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result, parameters), name
    )


def address_of(symbol: str) -> Int:
    """Returns the address of a symbol that was registered with `binding.add_symbol`.

    Code that refers to a symbol can be cached on disk. Code with a literal address cannot, because
    the address differs between processes.
    """
    return Int(builder().ptrtoint(declared(symbol, WORD), WORD))


def call(function: str | Int, *arguments: Word) -> Int:
    """Calls a C function of integers and pointers, by name or address.

    Every 64-bit ABI passes those in the same registers. If the result is narrower than 64 bits, the
    caller has to mask its upper bits.
    """
    parameters = [WORD] * len(arguments)
    if isinstance(function, str):
        callee = declared(function, WORD, *parameters)
    else:
        callee = pointer(function, ir.FunctionType(WORD, parameters))
    return Int(builder().call(callee, [raw(x) for x in arguments]))


def atomic(operation: str, address: Int, x: Word) -> Int:
    """Applies "add", "or" or "xchg" to a word atomically, and returns the old word.

    The operation is sequentially consistent.
    """
    return Int(builder().atomic_rmw(operation, pointer(address, WORD), raw(x), "seq_cst"))


def atomic_load(address: Int) -> Int:
    return Int(builder().load_atomic(pointer(address, WORD), "seq_cst", 8))


def compare_and_swap(address: Int, old: Word, new: Word) -> Int:
    """Atomically writes `new` if the word is `old`. Returns whether it was."""
    b = builder()
    outcome = b.cmpxchg(pointer(address, WORD), raw(old), raw(new), "seq_cst")
    return Int(b.zext(b.extract_value(outcome, 1), WORD))
