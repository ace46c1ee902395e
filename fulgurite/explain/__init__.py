"""What a program was compiled to: as data, as text, as a web page and as Graphviz."""

import sys
from types import ModuleType

from fulgurite.explain.analyzing import analyze
from fulgurite.explain.explanation import Explanation, explain

__all__ = ["Explanation", "analyze", "explain"]


class _CallablePackage(ModuleType):
    """`fulgurite.explain` names both the function and the package that holds `dot`."""

    __call__ = __wrapped__ = staticmethod(explain)


sys.modules[__name__].__class__ = _CallablePackage
