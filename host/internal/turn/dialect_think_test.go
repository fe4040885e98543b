package turn

func thinkFamily() family {
	return family{template: "<|im_start|>assistant\n<think>\n", examples: []example{
		untouched("switched off", " <think>a</think>"+tagged),
		untouched("no thinking", "\n a <think>b</think>\n").when(mayThink),
		untouched("part of a tag", " <thin").when(mayThink),
		reply("thinking", "\n<think>\na\n\nb\n</think>\n\n c\n", thought("a\n\nb"), said(" c\n")).when(mayThink),
		reply("empty thinking", "<think>\n\n</think>\n\nc", said("c")).when(mayThink),
		reply("cut short", "<think>a</thi", thought("a</thi")).when(mayThink),
	}}
}

func deepSeekR1Family() family {
	return family{examples: []example{
		reply("opened by the prompt", "a</think>b</think>", thought("a"), said("b</think>")).when(thinks),
		reply("opened twice", "<think>a</think>b", thought("a"), said("b")).when(thinks),
	}}
}
