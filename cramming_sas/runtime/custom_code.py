"""Running a saved model's custom block, provided that the user has named the same code or trusts it."""

from ..errors import UserError
from ..model import SasConfig
from ..model.custom_blocks import BlockCode, load_block_code, loaded_blocks
from ..storage.code_hash import compute_code_hash


def load_custom_block(config: SasConfig, trust_remote_code: bool) -> None:
    if not config.block_code:
        return
    code = dict(config.block_code)
    if not (trust_remote_code or find_loaded_code(compute_code_hash(config.block_class, code))):
        raise UserError(
            f"This model has the custom block '{config.block}', whose code is in its config.json. To run that code, "
            f"add trust_remote_code=true, or name the unchanged file as block={next(iter(code))}:{config.block_class}."
        )
    try:
        load_block_code(config.block_class, code)
    except ImportError as error:
        raise UserError(f"The custom block '{config.block}' needs a package that is not installed: {error}") from None


def find_loaded_code(code_hash: str) -> tuple[str, BlockCode] | None:
    """Return the class name and the code of the latest block with this hash that has run in this process."""
    blocks = ((class_name, code) for _, class_name, code in reversed(loaded_blocks.values()))
    return next((block for block in blocks if compute_code_hash(*block) == code_hash), None)
