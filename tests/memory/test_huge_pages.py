from featstore.runtime import pages


def test_arrays_lie_on_the_huge_pages_that_this_kernel_has(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "HUGE_PAGE_SIZE", setting := tmp_path / "size")
    assert pages._huge_page() == 2 << 20
    setting.write_text(f"{512 << 20}\n")
    monkeypatch.setattr(pages, "HUGE_PAGE", pages._huge_page())
    assert pages.zeros(600 << 20).ctypes.data % (512 << 20) == 0
