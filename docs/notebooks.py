"""A hook for MkDocs that puts the notebooks into the site, so that links to them work there too."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    for path in sorted((Path(__file__).parents[1] / "examples").glob("*.ipynb")):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/")
