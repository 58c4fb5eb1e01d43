"""Uploads an exported folder to the Hugging Face Hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi

from isotrain.support.errors import RunFailed, UserError, cause_of

# An earlier upload's weights would be loaded in place of these, or on top of them.
_STALE = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    "adapter_model.*",
]


def open_repo(name: str, public: bool) -> str:
    """Create the repository if need be, and return its full name. This comes before the export."""
    api = HfApi()
    try:
        repo = api.create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = api.model_info(repo).private
    except Exception as error:  # the Hub's client and httpx each raise their own kinds
        raise UserError(
            f"--push {name}: {cause_of(error)}. Check the name, and log in with `hf auth login` "
            "and a token that may write."
        ) from error
    if not public and not is_private:
        raise UserError(f"{repo} exists and is public. Add --public to upload to it.")
    if public and is_private:
        raise UserError(f"{repo} exists and is private. Remove --public, or open it on the Hub.")
    return str(repo)


def push(folder: Path, repo: str, message: str) -> str:
    """Returns the address of the commit."""
    try:
        commit = HfApi().upload_folder(
            repo_id=repo, folder_path=folder, commit_message=message, delete_patterns=_STALE
        )
    except Exception as error:
        raise RunFailed(
            f"The upload failed: {cause_of(error)}. {folder} is whole, and "
            f"`hf upload {repo} {shlex.quote(str(folder))}` tries again."
        ) from error
    return str(commit.commit_url)
