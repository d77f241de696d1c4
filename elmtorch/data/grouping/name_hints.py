"""What the name of a column or file suggests. A name settles a tie, and never overrules the values."""

import re
import unicodedata
from functools import lru_cache

_SUBJECT = r"(patient|subject|subj|participant|person|paciente|paziente|sujet|proband|teilnehmer)(s|en)?"
_SUBJECT_PREFIX = rf"({_SUBJECT}|pat|pt|individual|donor|volunteer|animal)"
_ID_SUFFIX = (
    r"(id|ids|identifier|identifiant|uid|no|nr|num|number|nummer|numero|code|key|name|nbr|ref|#|hash|barcode"
    r"|pseudonym)"
)
_PATIENT_NAME = re.compile(
    rf"{_SUBJECT}|(.* )?{_SUBJECT_PREFIX} ?{_ID_SUFFIX}( \d+)?|(n|{_ID_SUFFIX}) ?(d[eu]l? )?{_SUBJECT_PREFIX}"
    r"|patient\w+id|pid|ptid|u?subjid|pseudonym|(mrn|nhs)( no| number)?"
    r"|(medical record|hosp|hospital|chart) (no|number)"
)
_IDENTIFIER_NAME = re.compile(
    r"(.* )?(id|identifier|uid|uuid|guid)( .*)?|index|idx|row|rownames?|level 0|#|file ?name|accession"
    r"|(row|line|record|case|sample|study|serial|specimen|accession|image|scan|exam|encounter)"
    rf"( code)? ?{_ID_SUFFIX}"
)
_NAME_PART = r"(first|given|middle|maiden|last|family|full|sur|fore|nach|vor)"
_PERSONAL_DETAIL_NAME = re.compile(
    rf"(.* )?({_NAME_PART} ?name|name {_NAME_PART}|initials|(tele)?(ph|f)on[eo]?|e ?mail|address|ssn)"
    rf"( ({_ID_SUFFIX}|\d))?|({_SUBJECT_PREFIX} )?(name|(pre)?nom|nombre|apellidos?|(cog)?nome|tel|fax)"
)
_CATEGORY_NAME = re.compile(
    r"\b(site|cent(re|er)|hospital|clinic|ward|doctor|visit|slice|type|class|label|scanner|batch|plate|group"
    r"|fold|region|country|zip|postcode|drug|diagnosis|icd\d*|drg|date|time|day|week|month|year|age)s?\b"
)
_MEASUREMENT_NAME = re.compile(
    r"(weight|height|length|volume|size|area|count|level|score|dose|cost|charge|income|duration|distance)s?\b"
    r"|\b(days|hours|minutes|seconds|steps|total|g|kg|mg|mm|ml|ms|kcal|usd)\b"
)
# A numbered subject in a file or directory name, such as the sub-01 of BIDS.
NUMBERED_SUBJECT_PATTERN = (
    r"(?i)(?:^|[^a-z])(?P<name>sub-[a-z]*[0-9][a-z0-9]*"
    r"|(?:patient|subject|subj|sub|person)(?:[_ -][a-z]{0,4})?[0-9]+)"
)
# The part of a sample ID that names a visit, a side or a date.
VISIT_TOKEN = re.compile(
    r"(?i)(v|visit|fu|tp?|ses|session|week|wk?|day|d|month|m)[\W_]?\d+"
    r"|bl|baseline|fu|pre|post|left|right|l|r|od|os|(19|20)\d\d-?[01]\d-?[0-3]\d"
)


@lru_cache(maxsize=64, typed=True)  # each name is tested several times in a row
def normalize_words(name: object) -> str:
    """Return ``name`` as lowercase words without accents, so that PatientID equals patient_id.

    Args:
        name: A column name of any type.
    """
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", str(name)))
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unaccented)
    return " ".join(re.findall(r"[^\W_]+|#", separated.lower()))


def is_patient_name(name: object) -> bool:
    """Return whether ``name`` denotes a patient ID, as subject_id and MRN do.

    Args:
        name: A column name of any type.
    """
    return _PATIENT_NAME.fullmatch(normalize_words(name)) is not None


def is_personal_detail_name(name: object) -> bool:
    """Return whether ``name`` denotes a personal detail, such as a surname or a phone number.

    Args:
        name: A column name of any type.
    """
    return _PERSONAL_DETAIL_NAME.fullmatch(normalize_words(name)) is not None


def is_identifier_name(name: object) -> bool:
    """Return whether ``name`` denotes an identifier of any kind: of a patient, a sample or a row.

    Args:
        name: A column name of any type.
    """
    if is_patient_name(name) or is_personal_detail_name(name):
        return True
    return _IDENTIFIER_NAME.fullmatch(normalize_words(name)) is not None


def has_id_suffix(name: object) -> bool:
    """Return whether ``name`` ends in a word such as "id" or "no".

    Args:
        name: A column name of any type.
    """
    return re.search(f" {_ID_SUFFIX}$", normalize_words(name)) is not None


def is_measurement_name(name: object) -> bool:
    """Return whether ``name`` denotes a quantity or has a unit, as birth_weight and stay_days do.

    Args:
        name: A column name of any type.
    """
    return _MEASUREMENT_NAME.search(normalize_words(name)) is not None


def is_category_name(name: object) -> bool:
    """Return whether ``name`` denotes something that many patients share, such as a site or a diagnosis.

    Args:
        name: A column name of any type.
    """
    return _CATEGORY_NAME.search(normalize_words(name)) is not None and not is_patient_name(name)
