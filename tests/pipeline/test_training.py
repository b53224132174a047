def test_full_training_with_tied_embeddings_and_clipping(three):
    three.run("""
        for norm_type in 2.0, "inf":
            model, one = both("llama")
            assert_close(train(model, 4, norm_type), train(one, 4, norm_type), atol=1e-4, rtol=1e-4)
    """)


def test_lora_trains_saves_one_adapter_and_merges(three):
    three.run("""
        from peft import PeftModel

        model, one = lora(*both("qwen2", 0, 0.7, 0.6), modules_to_save=["lm_head"])
        assert_close(train(model), train(one), atol=1e-4, rtol=1e-4)
        expected = one.generate(**prompts(), max_new_tokens=6)
        assert_close(model.generate(**prompts(), max_new_tokens=6), expected)

        assert sent_bytes(lambda: model.save_pretrained("adapter")) < 60_000  # not the base model
        assert Path("adapter").exists() == (rank == 0)
        folder = Path("../rank 0/adapter")
        for base in both("qwen2"):
            again = PeftModel.from_pretrained(base, folder)
            assert_close(again.generate(**prompts(), max_new_tokens=6), expected)

        added, _ = both("qwen2")
        added.load_adapter(folder)
        assert_close(added.generate(**prompts(), max_new_tokens=6), expected)

        with pytest.raises(UsageError, match="safe_merge=True reads"):
            model.merge_and_unload(safe_merge=True)
        model.merge_and_unload().save_pretrained("merged", max_shard_size="50KB")
        merged = whole("../rank 0/merged").state_dict()
        assert_close(merged, one.merge_and_unload().state_dict(), atol=1e-4, rtol=1e-4)
    """)


def test_micro_batches_overlap(three):
    """Rank 2 begins the first micro-batch before the leader can begin the last."""
    three.run("""
        one = whole(tiny())
        model = load(tiny(), max_memory=limit(one, 0.5, 0.4, 0.4), micro_batches=3)
        model(**batch(0))
        store, rows = dist.distributed_c10d._get_default_store(), []

        def note(block, args):
            rows.append(len(args[0]))
            if rank == 2:
                store.set("begun", "yes")
            if rank == 0 and len(rows) == 3:
                store.wait(["begun"])

        own = model.placement.parts[rank].blocks
        model.model.layers[own[0]].register_forward_pre_hook(note)
        assert_close(model(**batch(1)).loss, one(**batch(1)).loss)
        assert rows == [2, 2, 1]
    """)


def test_a_batch_is_cut_unless_any_rank_has_a_hook_which_expects_all_of_it(three):
    three.run("""
        model, one = both("llama")
        model(**batch(0))
        first = model.model.layers[model.placement.parts[rank].blocks[0]].mlp
        rows, plain = [], first.forward
        first.forward = lambda x: rows.append(len(x)) or plain(x)
        model(**batch(1))
        assert rows == [2, 2, 1]
        for each in model, one:
            if not (last := each.model.layers[5].mlp).up_proj.weight.is_meta:
                last.register_forward_hook(lambda module, args, out: out - 9 * out[0])
        assert_close(model(**batch(1)).loss, one(**batch(1)).loss)
    """)


def test_gradient_checkpointing(three):
    three.run("""
        for reentrant in False, True:
            model, one = lora(*both("gpt2"), fan_in_fan_out=True)
            for each in model, one:
                each.gradient_checkpointing_enable({"use_reentrant": reentrant})
                each.enable_input_require_grads()
            assert_close(train(model), train(one), atol=1e-4, rtol=1e-4)
    """)


def test_half_precision(three):
    three.run("""
        model, one = both("llama", dtype="bfloat16")
        assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
        assert_close(train(model), train(one), atol=0, rtol=0.05)
        model, one = both("llama")
        with torch.autocast("cpu", torch.bfloat16):
            ours, theirs = model(**batch(0)), one(**batch(0))
        assert_close(ours.logits, theirs.logits, atol=0.1, rtol=0.05)
    """)


def test_an_overflow_on_one_rank_makes_every_scaler_skip_the_step(three):
    three.run("""
        model, one = both("llama", 0, 0.7, 0.6)
        scales = []
        for each in model, one:
            optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
            scaler = torch.amp.GradScaler("cpu", init_scale=1024)
            for step in range(3):
                scaler.scale(each(**batch(step)).loss).backward()
                if step == 1:
                    each.model.layers[5].mlp.up_proj.weight.grad[0, 0] = torch.inf
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [512, 512]
        assert_close(model(**batch(5)).loss, one(**batch(5)).loss)
        with pytest.raises(UsageError, match="different losses"):
            (model(**batch(0)).loss * (1024 if rank else 1)).backward()
    """)


def test_losses_of_ones_own_over_two_calls_and_large_logits(three):
    three.run("""
        model, one = both("", 0.9, 0.1, 0.1, folder=tiny(vocab_size=2000))
        outputs = []
        assert sent_bytes(lambda: outputs.append(model(**batch(1)))) < 100_000
        assert outputs[0].logits.shape == (5, 9, 2000)
        assert sent_bytes(lambda: outputs[0].logits.float().detach()) == 0
        for each, first in (model, outputs[0]), (one, one(**batch(1))):
            second = each(input_ids=batch(2)["input_ids"]).logits
            (first.loss + first.logits.square().mean() - second.softmax(-1)[0, 5, 5]).backward()
        same_grads(model, one)
    """)


def test_a_classifier_gets_its_new_head(three):
    three.run("""
        from transformers import AutoModelForSequenceClassification as cls

        torch.manual_seed(3)
        one = whole(tiny(), cls=cls, num_labels=3)
        torch.manual_seed(3)
        model = load(tiny(), cls, limit(one), num_labels=3)
        inputs = batch(0) | {"labels": torch.tensor([0, 1, 2, 1, 0])}
        for each in model, one:
            each(**inputs).loss.backward()
        same_grads(model, one)
    """)


def test_layers_that_are_added_after_the_split_are_saved_from_the_rank_that_trains_them(three):
    three.run("""
        model, one = both("qwen3", 0.35, 0.6, 0.35)
        assert model.placement.leader == 1
        for each in model, one:
            torch.manual_seed(0)
            each.lm_head = nn.Linear(32, VOCABULARY, bias=False)
            each.model.layers[5].mlp.up_proj = nn.Linear(32, 64, bias=False)
            train(each, 1)
        model.save_pretrained("new layers")
        saved = whole("../rank 0/new layers").state_dict()
        assert_close(saved, one.state_dict(), atol=1e-4, rtol=1e-4)
    """)


def test_what_other_libraries_cannot_do_to_it_is_refused_or_left_undone(three):
    three.run("""
        from peft import PrefixTuningConfig, get_peft_model
        from nbdist.train import prepare

        model, one = both("llama")
        prefix = PrefixTuningConfig(task_type="CAUSAL_LM")
        optimizer, rows = torch.optim.SGD(model.parameters()), torch.utils.data.DataLoader([0])
        for text, call in {
            "this one is split": lambda: prepare(model, optimizer, rows),
            "PrefixTuningConfig": lambda: get_peft_model(model, prefix),
            "reads weights that other": lambda: lora(model, init_lora_weights="pissa"),
        }.items():
            with pytest.raises(UsageError, match=text):
                call()
        compiled = torch.compile(model, backend="eager")
        assert_close(train(compiled, 2), train(one, 2), atol=1e-4, rtol=1e-4)
    """)


def test_new_tokens_can_be_added(three):
    three.run("""
        model, one = both("llama")
        for each in model, one:
            torch.manual_seed(0)
            each.resize_token_embeddings(VOCABULARY + 4)
        assert_close(train(model), train(one), atol=1e-4, rtol=1e-4)
    """)


def test_dropout_differs_between_stages_and_the_ranks_go_on_shuffling_alike(three):
    three.run("""
        model, _ = both("gpt2", resid_pdrop=0.5)
        masks, own = [], model.placement.parts[rank].blocks
        note = lambda module, args, out: masks.append((out[:1] == 0).flatten().tolist())
        model.transformer.h[own[0]].mlp.register_forward_hook(note)
        rows = torch.utils.data.DataLoader(batch(0, rows=8)["input_ids"], 4, shuffle=True)
        for epoch in range(2):
            for ids in rows:
                model.train()(ids, labels=ids).loss.backward()
        every = [None] * 3
        dist.all_gather_object(every, masks[-1])
        assert every[0] != every[1] != every[2] != every[0]
    """)


def test_gradients_that_would_be_wrong_are_refused(three):
    three.run("""
        model, one = both("llama")
        ids = batch(0)["input_ids"]
        with pytest.raises(UsageError, match="through a cache"):
            model(ids, cache=model(ids).cache).logits.sum().backward()
        embedded = one.model.embed_tokens(ids).detach().requires_grad_()
        with pytest.raises(UsageError, match="cannot serve torch.autograd.grad"):
            torch.autograd.grad(model(inputs_embeds=embedded).logits.sum(), embedded)
        loss = model(**batch(0)).loss
        loss.backward(retain_graph=True)
        with pytest.raises(UsageError, match="already gone through"):
            loss.backward()
        one(**batch(0)).loss.backward()
        same_grads(model, one)
        with pytest.raises(UsageError, match="LBFGS needs all gradients"):
            torch.optim.LBFGS(model.parameters())
        torch.optim.LBFGS(one.parameters())
    """)
