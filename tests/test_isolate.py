def test_each_test_has_a_process_and_a_crash_fails_only_its_own(pair):
    pair.write(
        """
        import atexit, itertools, os, pytest, warnings
        calls, SEEN = itertools.count(), set()
        @pytest.mark.parametrize("name", ["a b", "c::d"])
        def test_alone(name):
            SEEN.add(name)
            warnings.warn("careful")
            assert SEEN == {name}
        def test_crashes(): os.abort()
        def test_crashes_in_a_repeat():
            if next(calls): os._exit(0)
        def test_aborts_at_exit(): atexit.register(os.abort)
        def test_fails(): assert 1 == 2
        def test_skips(): pytest.skip("not here")
    """,
        "test_crashing.py",
    )
    outcome = pair.check("--gpuleak-isolate", "-rs", "--junitxml=junit.xml")
    assert "5 failed, 3 passed, 1 skipped, 2 warnings" in outcome.last_line
    assert "SIGABRT before the check ended" in outcome.findings("test_crashes")["exit-crash"]
    assert "status 0" in outcome.findings("test_crashes_in_a_repeat")["exit-crash"]
    assert "SIGABRT after the test" in outcome.findings("test_aborts_at_exit")["exit-crash"]
    assert (outcome["test_leak"]["verdict"], outcome["test_clean"]["verdict"]) == ("leak", "clean")
    assert "assert 1 == 2" in outcome.output
    assert "not here" in outcome.output
    assert 'tests="9"' in (pair.path / "junit.xml").read_text()


def test_tests_from_an_installed_package(project):
    arguments = "--pyargs", "numpy.fft.tests.test_helper", "-k", "TestFFTFreq"
    outcome = project.run("--gpuleak", "--gpuleak-isolate", *arguments)
    assert (outcome.status, set(outcome.verdicts.values())) == (0, {"clean"})
