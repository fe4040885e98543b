package conformance

// settingChecks each take a worker of their own.
func settingChecks() []check {
	mixed := func(d *driver) { d.mixedWorkload() }
	checks := []check{
		{name: "state/prefill_cache_hit", settings: settings{unchunked: true}, suspect: "the block table on the path for a prefix hit", run: prefillCacheHit},
		{name: "limits/shared_blocks", settings: settings{smallPool: true}, run: sharedBlocks,
			suspect: "an operator that counts a shared block once per request, which Limits.MaxBlocksPerStep must declare"},
		{name: "settings/enforce_eager", settings: settings{eager: true}, once: true, suspect: "the path without graphs", run: mixed},
		{name: "settings/block_size", settings: settings{blockSize: 32}, once: true, suspect: "a fixed block size that Configure does not impose", run: mixed},
		{name: "settings/long_context", settings: settings{long: true}, once: true, suspect: "a causal mask or a RoPE table of a fixed size", run: func(d *driver) {
			r := d.add(d.text(0, longContext-6), greedy())
			d.step(r.chunk(2047))
			d.step(r.chunk(2))
			d.generate(3, r)
		}},
	}
	for _, dtype := range dtypes() {
		checks = append(checks, check{
			name: "dtype/" + string(dtype), settings: settings{dtype: dtype}, once: true, run: mixed,
			suspect: "a conversion to or from this type, or sums that are kept in it",
		})
	}
	return checks
}

func prefillCacheHit(d *driver) {
	prompt := d.text(0, 2*d.config.BlockSize+3)
	owner, r := d.solo(prompt, greedy(), 1), d.add(prompt, greedy())
	d.hit(r, owner, 2)
	state := d.step(r.rest(), d.add(d.text(1, 5), greedy()).rest())
	if !d.config.ChunkedPrefill {
		d.expect("PrefillCacheHit", state)
	}
	d.generate(2, owner, r)
}

// sharedBlocks has requests read more blocks in sum than the pool holds. That
// must work, unless the worker declares a limit; then it must hold to it.
func sharedBlocks(d *driver) {
	prompt := d.text(0, 2*d.config.BlockSize+1)
	owner := d.solo(prompt, greedy(), 1)
	requests, shares := []*request{owner}, []share{owner.rest()}
	for len(requests) < maxNumSeqs {
		r := d.add(prompt, greedy())
		d.hit(r, owner, 2)
		requests, shares = append(requests, r), append(shares, r.rest())
	}
	if n := d.fit(shares); n < len(shares) {
		d.refuse(d.plan(shares[:n+1]...), "its requests read more blocks than MaxBlocksPerStep")
	}
	d.generate(2, requests...)
}
