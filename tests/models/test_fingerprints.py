import copy

from interp.models.fingerprints import identity


def test_rotary_tables_count_by_their_values_and_not_by_whether_blocks_share_them(model):
    moved = copy.deepcopy(model, {id(model.tokenizer): model.tokenizer})
    for attn in (block.attn for block in moved.blocks):  # as a move to a GPU does
        attn.rotary_cos, attn.rotary_sin = attn.rotary_cos.clone(), attn.rotary_sin.clone()
    seen = [identity(moved)]
    assert seen == [identity(model)]
    for block in moved.blocks[1:]:
        block.attn.rotary_sin.zero_()
        seen.append(identity(moved))
    assert len(set(seen)) == 3
