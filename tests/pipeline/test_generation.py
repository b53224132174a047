import pytest


@pytest.fixture(scope="module")
def chat(three):
    """A model with sliding windows on ranks 2 and 1, so that rank 0 holds nothing."""
    three.run("""
        talker, alone = both("gemma2", 0, 0.5, 0.7)
        assert talker.placement.stages == (2, 1)
    """)
    return three


def test_sampling_follows_the_leaders_seed_on_every_rank(chat):
    chat.run("""
        for options in {}, {"num_beams": 2}, {"num_return_sequences": 3, "top_p": 0.9}:
            options = prompts() | options | {"do_sample": True, "max_new_tokens": 9}
            torch.manual_seed(2)
            expected = alone.generate(**options)
            torch.manual_seed(rank)
            assert_close(talker.generate(**options), expected)
    """)


def test_other_ways_to_decode(chat):
    chat.run("""
        ids = torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])
        for options in (
            {"use_cache": False},
            {"prompt_lookup_num_tokens": 3},
            {"prefill_chunk_size": 3},
            {"repetition_penalty": 2.0, "guidance_scale": 1.5},
        ):
            options["max_new_tokens"] = 8
            assert_close(talker.generate(ids, **options), alone.generate(ids, **options))
    """)


def test_scores_are_real_and_a_returned_cache_continues_the_text(chat):
    chat.run("""
        from copy import deepcopy
        from transformers import DynamicCache

        options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
        ids = torch.tensor([[4, 8, 15]])
        ours, theirs = talker.generate(ids, **options), alone.generate(ids, **options)
        assert_close(ours.scores, theirs.scores)
        assert ours.cache.get_seq_length() == 7
        foreign = next(i for i in range(6) if i not in talker.placement.parts[rank].blocks)
        with pytest.raises(UsageError, match="has no values here"):
            ours.cache.layers[foreign].keys
        longer = torch.cat([ours.sequences, ids], 1)
        assert_close(
            talker.generate(longer, cache=ours.cache, max_new_tokens=5),
            alone.generate(longer, max_new_tokens=5),
        )
        with torch.no_grad():
            step = talker(ids, cache=DynamicCache())
        assert_close(
            talker(ids[:, :1], cache=deepcopy(step.cache)).logits[:, -1],
            alone(torch.cat([ids, ids[:, :1]], 1)).logits[:, -1],
        )
    """)


def test_one_ranks_criterion_stops_all_and_any_rank_can_stream(chat):
    chat.run("""
        class Streamer(list):
            def put(self, tokens):
                self.append(tokens.tolist())

            def end(self):
                self.append("end")

        def stops_at(length):
            return [lambda ids, scores, **_: torch.tensor([ids.shape[1] >= length])]

        ids, ours, theirs = torch.tensor([[4, 8]]), Streamer(), Streamer()
        expected = alone.generate(ids, streamer=theirs, stopping_criteria=stops_at(6))
        streamer = ours if rank < 2 else None
        tokens = talker.generate(ids, streamer=streamer, stopping_criteria=stops_at(4 + rank))
        assert_close(tokens, expected)
        assert ours == theirs * (rank < 2) and len(theirs) == 6
    """)


def test_generate_can_run_on_a_thread_for_an_iterator_streamer(chat):
    chat.run("""
        from threading import Thread
        from types import SimpleNamespace
        from transformers import TextIteratorStreamer

        words = SimpleNamespace(decode=lambda ids: "".join(f"{each} " for each in ids))
        ids = torch.tensor([[4, 8]])
        for _ in range(2):
            streamer = TextIteratorStreamer(words)
            options = {"streamer": streamer, "max_new_tokens": 4}
            (thread := Thread(target=talker.generate, args=[ids], kwargs=options)).start()
            assert "".join(streamer) == words.decode(alone.generate(ids, max_new_tokens=4)[0])
        thread.join()
    """)


def test_a_token_costs_hidden_states_and_not_logits(three):
    three.run("""
        wide, _ = both("", 0.2, 0.9, 0, folder=tiny(vocab_size=2000))
        ids = torch.tensor([[4, 8]])
        def cost(n):
            return sent_bytes(lambda: wide.generate(ids, min_new_tokens=n, max_new_tokens=n))
        cost(2)
        assert (cost(12) - cost(2)) / 10 < (2000 if rank < 2 else 1)  # the logits are 8,000 bytes
    """)


def test_what_cannot_be_right_is_refused_on_every_rank_and_the_model_still_works(chat):
    chat.run("""
        ids = torch.tensor([[4, 8]])
        for text, call in {
            "cannot give hidden_states": lambda: talker(ids, output_hidden_states=True),
            "cannot give attentions": lambda: talker(ids, output_attentions=True),
            "needs a DynamicCache": lambda: talker.generate(ids, cache_implementation="static"),
            "different values for argument 1": lambda: talker.generate(ids + (rank == 1)),
            "values for max_new_tokens": lambda: talker.generate(ids, max_new_tokens=rank + 1),
            "on the meta device": lambda: talker(ids.to(next(talker.parameters()).device)),
            "different ways": lambda: talker(ids) if rank else talker.generate(ids),
            "whole model": lambda: talker.model(ids),
            "cannot be copied": lambda: __import__("copy").deepcopy(talker),
            "another rank holds": lambda: torch.save(talker.state_dict(), "part.pt"),
        }.items():
            with pytest.raises(UsageError, match=text):
                call()
        with pytest.raises(ValueError, match="no_such_option"):
            talker.generate(ids, no_such_option=1)
        assert_close(talker.generate(ids, max_new_tokens=4), alone.generate(ids, max_new_tokens=4))
        assert talker.device == device
    """)
