"""Each rule of the lint fires on a faulty snippet, and stays quiet on its correction."""

import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from lint_kernels import lint

BODY = "__aicore__ inline void f(GM_ADDR p) {{ {} }}"

STATEMENTS = [
    ("double a = 1;", "float a = 1;  /* not double */", "no double"),
    ("Muls(a, b, 0.5, n);", "Muls(a, b, 0.5f, n);", "literal"),
    ("float a = 1e-3;", "float a = 1.5e-3f;", "literal"),
    ("g(reinterpret_cast<half*>(p));", "g(reinterpret_cast<__gm__ half*>(p));", "__gm__"),
    ("g((half*)p);", "g((__gm__ half*)p);", "__gm__"),
    ("g(static_cast<uint32_t>(2.0f * a));", "g(static_cast<int32_t>(2.0f * a));", "unsigned"),
    ("g(std::min(a, b));", "g(lesser(a, b));", "standard library"),
    ("g(new int);", "g(renewed);", "not on the device"),
    ("g([&] { h(); });", "g(a[i]);", "lambda"),
    ("if (ASCEND_IS_AIV) { g(); }", "if ASCEND_IS_AIV { g(); }", "alone"),
    ("g(a.at());", "g(a);", "emulator"),
]

DEFINITIONS = [
    ("#if ASC_DEVKIT_MAJOR >= 9\n#endif", "#pragma once", "conditional"),
    ("inline int f() { return 1; }", "__aicore__ inline int f() { return 1; }", "__aicore__"),
    (
        "namespace n { template <class T> class A { A(T a) : a_(a) {} }; }",
        "namespace n { template <class T> class A { __aicore__ inline A(T a) : a_(a) {} }; }",
        "__aicore__",
    ),
    (
        "__aicore__ inline void f(half* p) {}",
        "__aicore__ inline void f(__gm__ half* p) {}",
        "pointer parameter",
    ),
]


class LintTest(unittest.TestCase):
    def test_rules(self):
        cases = [(BODY.format(a), BODY.format(b), words) for a, b, words in STATEMENTS]
        for faulty, correct, words in cases + DEFINITIONS:
            with self.subTest(faulty):
                self.assertEqual(lint(correct), [])
                [(line, message)] = lint("// A heading.\n" + faulty)
                self.assertEqual(line, 2)
                self.assertIn(words, message)

    def test_every_qualifier_of_the_kernels_is_missed_when_removed(self):
        removals = 0
        for path in (Path(__file__).parent.parent / "op_kernel").iterdir():
            source = path.read_text(encoding="utf-8")
            for word in ("__aicore__", "__gm__"):
                parts = source.split(word)
                for i in range(1, len(parts)):
                    removals += 1
                    without = word.join(parts[:i]) + word.join(parts[i:])
                    self.assertNotEqual(lint(without), [], f"{word} {i} of {path.name}")
        self.assertGreater(removals, 50)


if __name__ == "__main__":
    unittest.main()
