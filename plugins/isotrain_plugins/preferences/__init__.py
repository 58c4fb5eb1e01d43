"""Tasks that learn from judged replies: DPO, ORPO, SimPO and KTO."""
