"""The documents that the rows come from."""

from __future__ import annotations

from typing import NamedTuple


class Citation(NamedTuple):
    title: str
    place: str


_SDK = "aws-neuron/aws-neuron-sdk@81ce03ae"
_OLDER_SDK = "aws-neuron/aws-neuron-sdk@v2.26.0:general/nki"

ISA = Citation("ISA 0.6", f"{_SDK}:nki/api/nki/isa/__init__.py")
ISA_07 = Citation(
    "ISA 0.7",
    "aws-neuron/neuron-agentic-development:skills/neuron-nki-docs/references/programming/api/api-nki-isa-*.md",
)
ISA_08 = Citation("ISA 0.8", "the reference pages of nki.isa and nki.lnc in the Neuron 2.34 documentation")
LANGUAGE = Citation("Language 0.6", f"{_SDK}:nki/api/nki/language/__init__.py")
COMMON = Citation("Common fields", f"{_SDK}:nki/api/nki.api.shared.rst")
COMMON_07 = Citation("Common fields 0.7", "the page NKI ISA API Common Fields of the Neuron 2.33 documentation")
OLDER_COMMON = Citation("Common fields 2.26", f"{_OLDER_SDK}/api/nki.api.shared.rst")
OLDER_ERRORS = Citation("Errors 2.26", f"{_OLDER_SDK}/api/nki.errors.rst")
NOTES = Citation("Release notes", f"{_SDK}:release-notes/components/nki.rst")
STUBS = Citation("Signatures", "aws-neuron/aws-neuron-sdk:nki/api/nki/isa/__init__.py, compared between its tags")
TRN1_GUIDE = Citation("Trainium guide", f"{_SDK}:nki/guides/architecture/trainium_inferentia2_arch.rst")
TRN2_GUIDE = Citation("Trainium2 guide", f"{_SDK}:nki/guides/architecture/trainium2_arch.rst")
PATTERN_GUIDE = Citation("Access patterns", f"{_SDK}:nki/deep-dives/nki-aps.rst")
DGE_GUIDE = Citation("DGE guide", f"{_SDK}:nki/deep-dives/nki-dge.rst")
MX_GUIDE = Citation("MX guide", f"{_SDK}:nki/deep-dives/mxfp-matmul.rst")
BASE_PARTITIONS = Citation(
    "NCC_IBIR297",
    "that error of AWS's compiler, and aws-neuron/nki-library@d2ad3a5:src/nkilib_src/nkilib/core/embeddings/rope.py",
)
LIBRARY = Citation("Library", "aws-neuron/nki-library@d2ad3a5:src/nkilib_src/nkilib/core")
COLLECTIVES = Citation("Collectives 0.7", "the reference pages of nki.collectives in the Neuron 2.33 documentation")
COLLECTIVES_GUIDE = Citation("Collectives guide", f"{_SDK}:neuron-runtime/about/collectives.rst")
COLLECTIVES_LIBRARY = Citation(
    "Library's collectives",
    "aws-neuron/nki-library@d2ad3a5:test/integration/nkilib/experimental/collectives/test_collectives.py",
)
OURS = Citation("kernellang", "NKI does not say what the form means, or kernellang cannot express it")
